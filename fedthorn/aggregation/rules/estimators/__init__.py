"""Robust estimates of the mean, from one round's distances, ranks or spectrum."""
