"""The meter's door for HTTP clients. It passes bytes through, and translates nothing."""
