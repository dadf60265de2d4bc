"""Headless coding agents: how each is started, and how its run is judged."""
