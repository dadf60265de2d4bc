"""Keeping a fleet's records in order: the regular sweep, and repairs."""
