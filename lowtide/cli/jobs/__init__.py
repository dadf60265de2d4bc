"""The commands that add, show and change jobs."""
