"""The tensor operations on which the rules spend their time."""
