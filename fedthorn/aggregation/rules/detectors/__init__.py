"""Rules that look for the marks of an attack, and leave out whoever bears them."""
