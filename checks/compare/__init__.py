"""Comparison of submissions: each gets the same conversations, and a judge gives win rates with their intervals."""
