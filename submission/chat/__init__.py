"""A model's own chat template as the formatter."""
