"""What `up` and `prune` would change, found without changing anything."""
