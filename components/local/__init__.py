"""The local target: child processes and a route on loopback."""
