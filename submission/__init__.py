"""The data that every other package shares: submissions, channels, platform settings, plans, prompts and errors."""
