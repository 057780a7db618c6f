"""`slipway compare`."""
