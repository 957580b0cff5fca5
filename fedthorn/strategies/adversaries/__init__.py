"""Wrappers that play an adversary in a user's own project: poisoners, and a curious server."""
