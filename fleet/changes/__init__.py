"""Finds out from git which submission files have changed."""
