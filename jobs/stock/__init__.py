"""Jobs of stock RQ producers. They are claimed and settled like ours, and run by RQ's code."""
