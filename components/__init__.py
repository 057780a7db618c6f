"""Pulumi components, and thin dynamic providers over the other packages."""

from submission.moved import serve_old_paths

serve_old_paths()
