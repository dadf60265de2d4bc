"""What runs inside a job's own process. It loads neither redis nor pydantic, to start quickly."""
