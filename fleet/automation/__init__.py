"""Runs the Pulumi CLI, and reads and repairs its backend."""
