"""What `apply` publishes: the fleet's settings and its handlers."""
