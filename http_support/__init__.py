"""HTTP code shared by the predictor and the local target's reverse proxy."""
