"""Conversations, and the five templates that turn one into a prompt."""
