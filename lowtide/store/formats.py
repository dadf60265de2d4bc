"""Storage formats. An older lowtide refuses a newer one, so it cannot run around a new rule."""

LATEST_FORMAT = 2  # as in lua/lib/base.lua
