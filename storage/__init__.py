"""Checkpoint sources (the Hub or a folder), object stores (S3 or a folder), and the manifest of an artifact."""
