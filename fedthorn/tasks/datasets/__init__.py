"""The built-in datasets, and where their files come from."""
