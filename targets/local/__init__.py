"""The local target, which runs builds, predictors, routes and an S3 server as processes on this machine."""
