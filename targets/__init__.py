"""Where things run."""

from submission.moved import serve_old_paths

serve_old_paths()
