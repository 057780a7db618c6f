"""`slipway preview` and `slipway changes`."""
