"""The sections of the platform file."""
