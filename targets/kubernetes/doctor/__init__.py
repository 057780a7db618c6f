"""Checks of a cluster, for `slipway doctor` and before an update."""
