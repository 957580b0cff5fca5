"""Harden and audit federated learning on Flower."""

__version__ = "0.2.0"
