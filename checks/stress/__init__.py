"""The stress check, which an endpoint must pass before it gets traffic. `runner.run_gate` is the entry point."""
