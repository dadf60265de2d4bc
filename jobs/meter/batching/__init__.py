"""Provider batches: sets of calls that a provider answers in its own time, at a lower price."""
