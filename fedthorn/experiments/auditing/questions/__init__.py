"""The four questions that an audit asks of a scenario."""
