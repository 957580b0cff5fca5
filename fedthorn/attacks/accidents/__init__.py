"""Faults that need no ill will: a broken data pipeline, or a site that is stuck."""
