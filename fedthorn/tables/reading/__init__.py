"""A user's table, as people really save it, turned into typed columns and class numbers."""
