"""A strategy for each rule: a signature with its options, and nothing else."""
