"""Derives each tensor's change from an adapter's config and headers, by PEFT's rules. `planner` is the entry point."""
