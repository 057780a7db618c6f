"""The model server, `python -m serving`: `web` (routes) calls `predictor` (best-of-N), which calls `engines`."""
