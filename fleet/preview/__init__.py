"""Predicts what `up` and `prune` would change, without changing anything."""
