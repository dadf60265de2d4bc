"""What a person does to jobs that are there already."""
