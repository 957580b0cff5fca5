"""Attacks on the model's accuracy that take no notice of the defence."""
