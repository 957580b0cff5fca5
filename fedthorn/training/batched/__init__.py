"""Many clients' training at once."""
