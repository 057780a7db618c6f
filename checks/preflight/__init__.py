"""Refuses a doomed submission before anything is built, from its files' names, its config, tokenizer and headers."""

from checks.preflight.inspection import holds_adapter, inspect, resolve, try_chat_template
from checks.preflight.judgement import describe, judge, with_remarks

__all__ = ["describe", "holds_adapter", "inspect", "judge", "resolve", "try_chat_template", "with_remarks"]
