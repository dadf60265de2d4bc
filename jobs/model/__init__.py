"""The plain data that the other rooms pass around."""
