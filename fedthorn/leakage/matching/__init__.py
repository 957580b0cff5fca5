"""Gradient inversion: searching for rows whose update matches the one that was sent."""
