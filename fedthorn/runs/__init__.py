"""The stored formats: run folders, checkpoints and recordings."""
