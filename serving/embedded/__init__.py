"""The engine inside the predictor: one request at a time, on native CPU kernels or on torch."""
