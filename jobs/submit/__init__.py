"""From a producer's request to a stored job."""
