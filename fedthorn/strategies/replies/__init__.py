"""Reading what clients send, none of which is trusted."""
