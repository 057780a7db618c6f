"""`slipway init`."""
