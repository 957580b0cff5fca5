"""A user's table: read, typed and encoded for a network."""
