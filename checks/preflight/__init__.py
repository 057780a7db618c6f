"""Preflight: refuses a submission that cannot be served before anything is built. It reads headers, never weights."""

from checks.preflight.engine_size import EngineSize, EngineSizer, adapter_obstacle
from checks.preflight.findings import check_submission, with_warnings
from checks.preflight.inspection import holds_adapter, inspect_model, resolve_commit, try_chat_template
from checks.preflight.local_gpus import can_run_vllm
from checks.preflight.memory_fit import FitFinder
from checks.preflight.summary import summary_lines

__all__ = [
    "EngineSize",
    "EngineSizer",
    "FitFinder",
    "adapter_obstacle",
    "can_run_vllm",
    "check_submission",
    "holds_adapter",
    "inspect_model",
    "resolve_commit",
    "summary_lines",
    "try_chat_template",
    "with_warnings",
]
