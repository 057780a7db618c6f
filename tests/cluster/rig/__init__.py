"""A cluster for tests: real control plane, and stand-ins for what needs containers or cannot be downloaded."""
