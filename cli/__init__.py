"""The `slipway` command: arguments in, words and tables out."""

from submission.moved import serve_old_paths

serve_old_paths()
