"""The published aggregation rules, one to a file."""
