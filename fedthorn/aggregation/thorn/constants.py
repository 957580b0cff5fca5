"""Every constant on which Thorn's verdicts depend. `docs/thorn.md` has them in one table."""

LIMIT = 2.5
"""How many times the usual count, or the usual length, a client may have."""
GROSS = 10.0
"""From this many times the usual length or statistics, a client is flagged. Its square is the
most that one site's data may be, in median sites."""
OPPOSITION = 0.3
"""The shortfall of support, as a cosine, from which a client is flagged."""
UNDOING = 0.4
"""The part against the model's progress, in usual lengths, from which a client is flagged."""
NOISE = 0.05
"""The least spread of any measure, so that clients who agree closely accuse nobody by it."""
SPREADS = 3.0
"""The median deviations that are added to each threshold, and the highest score."""
SKEW = 0.75
"""The opposition that label skew alone causes between two classes."""
STAKE = 0.2
"""Suspects who hold less of the data than this need that much more evidence."""
MEMORY = 0.75
"""What a record keeps from one of its client's rounds to the next."""
FULL_VOICE = 256
"""A layer of fewer values is a noisier witness, and counts for less."""

TINY = 1e-30
