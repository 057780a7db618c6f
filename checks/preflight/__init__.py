"""Refuses a doomed submission before anything is built, from its files' names, its config, tokenizer and headers."""

from checks.preflight.inspection import inspect, resolve, try_chat_template
from checks.preflight.judgement import describe, judge

__all__ = ["describe", "inspect", "judge", "resolve", "try_chat_template"]
