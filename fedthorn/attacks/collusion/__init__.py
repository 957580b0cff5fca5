"""How malicious clients in different processes act as one adversary."""
