"""A job while it runs, and how its outcome is decided."""
