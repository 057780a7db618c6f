"""This machine's GPUs as serving classes, so that preflight sizes a local engine as it sizes a cluster's."""

from functools import cache
from importlib import metadata
from importlib.util import find_spec

from submission.gpus import Gpu, nvidia_gpus
from submission.settings.placement import ServingClass
from submission.settings.serving import PARALLELISM_OPTIONS, ServingSettings

# With any of these vLLM options the operator places the engine, and Slipway does not.
_PLACING_OPTIONS = (*PARALLELISM_OPTIONS, "--gpu-memory-utilization", "--config")


@cache
def _gpus() -> list[Gpu]:
    return sorted(nvidia_gpus(), key=lambda gpu: -gpu.total_bytes)


def gpu_classes(serving: ServingSettings) -> list[ServingClass]:
    """Returns a class for 1, 2, 4 … GPUs. There are none if the engine will not compute on one."""
    if not _gpus() or serving.vllm.url or serving.vllm.has_argument(*_PLACING_OPTIONS):
        return []
    if not (serving.starts_vllm and serving.vllm.python) and metadata.version("torch").endswith("+cpu"):
        return []
    return [
        ServingClass.model_construct(
            name=f"{count} × {gpu.name}", gpus=count, gpu_memory_gib=round(gpu.total_bytes / 2**30, 2)
        )
        for count, gpu in enumerate(_gpus() if serving.starts_vllm else _gpus()[:1], 1)
        if count.bit_count() == 1
    ]


def can_run_vllm(serving: ServingSettings) -> bool:
    """Returns whether this machine has a GPU, and vLLM is installed beside Slipway or in the Python that is set."""
    return bool(_gpus() and (serving.vllm.python or find_spec("vllm")))
