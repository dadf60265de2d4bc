"""`lowtide migrate`: from what a release stored to the present format. Only this knows the past."""
