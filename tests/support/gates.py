"""Gate settings for tests."""

# For tiny models with random weights, whose replies are noise: two requests, and no rule about quality.
TINY_GATE = {
    "requests": 2,
    "warmup": 0,
    "timeout": 120,
    "pause": 0,
    "latency": {"p90": 120},
    "max_perplexity": None,
    "max_degenerate_rate": None,
}
