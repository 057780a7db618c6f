"""The vocabulary: submissions, platform settings, names, prompts and errors."""
