"""Prompt formatting with a model's own Jinja chat template."""
