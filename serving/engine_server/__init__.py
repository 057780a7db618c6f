"""A shared engine: one set of weights that serves many submissions' predictors, each with its own adapter."""
