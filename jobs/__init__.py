"""A job's life on RQ: enqueue, claim, lease and settle; the worker and its handlers."""
