"""What becomes a job, and who hears the outcome."""
