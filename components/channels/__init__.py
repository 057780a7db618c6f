"""A channel as a stack: one address over several submissions."""
