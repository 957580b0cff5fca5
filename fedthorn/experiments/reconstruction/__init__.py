"""Reading rows out of recorded updates."""
