"""Parses files as people save them: YAML, JSON and pasted records."""
