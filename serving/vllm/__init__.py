"""The vLLM engine: a client of its OpenAI-compatible server, and that server's supervision."""
