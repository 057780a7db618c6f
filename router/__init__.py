"""A channel's router, the same program on both targets: `python -m router`."""
