"""Functions that run inside their worker, on a thread or on its event loop."""
