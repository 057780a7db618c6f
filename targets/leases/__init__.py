"""Leases on what stacks share: artifacts and engines. The first lease makes one, and the last release removes it."""
