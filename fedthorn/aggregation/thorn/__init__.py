"""Thorn, the default defence. `docs/thorn.md` gives the whole rule."""
