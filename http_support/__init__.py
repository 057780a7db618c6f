"""HTTP code that the predictor and the local route share."""
