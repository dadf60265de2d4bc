"""Measures lowtide against its targets. docs/performance.md has the method."""
