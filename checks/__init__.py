"""Preflight and the stress check, as plain functions that return results."""
