"""Attacks on the model's accuracy that are shaped to a defence."""
