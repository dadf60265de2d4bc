"""The commands that set a host up."""
