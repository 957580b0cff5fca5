"""What an operator sees of a strategy: who the sites are, and a record of every decision."""
