"""Everything between a claimed job and its outcome. Nothing here talks to Redis."""
