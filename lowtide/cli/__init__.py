"""The `lowtide` command."""

from lowtide.cli.app import main

__all__ = ["main"]
