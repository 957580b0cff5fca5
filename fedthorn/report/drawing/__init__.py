"""Charts, tables and templates, which every page is made of."""
