"""Training as a pure function of the rows, which an attack can differentiate."""
