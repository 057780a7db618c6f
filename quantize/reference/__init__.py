"""transformers is the reference. It is asked in a child process, and its answers are remembered."""
