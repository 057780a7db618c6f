"""The vocabulary: submissions, platform settings, names, prompts and errors."""

from submission.moved import serve_old_paths

serve_old_paths()
