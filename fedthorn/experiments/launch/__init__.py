"""Starting one run, on either engine."""
