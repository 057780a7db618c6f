"""Benchmarks of speed, memory and accuracy. Each measures Slipway and its alternatives in the same run."""
