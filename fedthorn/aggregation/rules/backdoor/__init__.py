"""Published rules that are aimed at backdoors."""
