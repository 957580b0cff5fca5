"""Steps that clip, mix or filter the updates before a rule sees them."""
