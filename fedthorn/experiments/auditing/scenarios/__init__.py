"""What is audited: a table's rows in their parts, and a training, simulated or recorded."""
