"""The kinds of handler: what happens between a claimed job and what it did."""
