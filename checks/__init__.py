"""Checks of a submission: preflight before the build, the stress check of its endpoint, and comparisons."""
