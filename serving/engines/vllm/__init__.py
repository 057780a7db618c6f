"""The vLLM engine: a client of vLLM's OpenAI-compatible server, and the supervisor of that server's process."""
