"""Finding rows in a gradient's row spaces, each with a proof."""
