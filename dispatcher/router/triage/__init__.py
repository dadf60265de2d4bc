"""Whether a text is worth a job: free rules against noise, then a score."""
