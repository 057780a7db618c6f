"""Preflight: refuses a submission that cannot be served before anything is built. It reads headers, never weights."""

from checks.preflight.inspection import holds_adapter, inspect, resolve, try_chat_template
from checks.preflight.judgement import judge, with_remarks
from checks.preflight.summary import describe

__all__ = ["describe", "holds_adapter", "inspect", "judge", "resolve", "try_chat_template", "with_remarks"]
