"""The predictor's HTTP API: KServe's V1 routes, OpenAI's routes, health checks and metrics."""
