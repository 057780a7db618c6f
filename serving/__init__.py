"""The predictor."""

from submission.moved import serve_old_paths

serve_old_paths()
