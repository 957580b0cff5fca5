"""A client's local training: one description, and the ways to carry it out."""
