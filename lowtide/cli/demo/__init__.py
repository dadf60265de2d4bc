"""The demo, and its make-believe agent."""
