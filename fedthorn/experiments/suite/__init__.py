"""A suite of federations, with and without faults, on which to judge a defence."""
