"""Every constant on which Thorn's verdicts depend. `docs/thorn.md` has them in one table."""

LIMIT = 2.5
"""How many times the usual count, or the usual length, a client may have."""
GROSS = 10.0
"""From this many times the usual length or statistics, a client is flagged. Its square is the
most that one site's data may be, in median sites."""
OPPOSITION = 0.3
"""The sum of evidence, in cosines, from which a client is flagged."""
DAMPING = 0.25
"""What is kept of the part of an update that label skew causes."""
NOISE = 0.05
"""The least spread of any measure, so that clients who agree closely accuse nobody by it."""
SPREADS = 3.0
"""The median deviations that are added to each threshold, and the highest score."""
STAKE = 0.2
"""Suspects who hold less of the data than this need that much more evidence."""
MEMORY = 0.75
"""What a record keeps from one of its client's rounds to the next."""
FULL_VOICE = 256
"""A layer of fewer values is a noisier witness, and counts for less."""
ROWS_READ = 32
"""The rows of a layer from which its inputs are estimated."""
COPY = 200
"""Two updates are copies if a majority is this many times as far from the median client."""
FEWEST_TO_JUDGE = 3

ROUNDING = 1e-6
TINY = 1e-30
