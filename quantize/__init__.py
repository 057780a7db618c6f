"""Checkpoint in, artifact out."""

from submission.moved import serve_old_paths

serve_old_paths()
