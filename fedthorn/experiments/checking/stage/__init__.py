"""What runs inside a check's worker, beside the project's own code."""
