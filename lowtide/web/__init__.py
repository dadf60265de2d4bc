"""What `lowtide serve` answers: metrics, the API and the status page."""
