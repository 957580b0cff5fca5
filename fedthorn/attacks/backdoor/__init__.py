"""Attacks that teach the model a trigger, and leave its accuracy alone."""
