"""One module for each subject of the table. A row is a function that yields its findings."""
