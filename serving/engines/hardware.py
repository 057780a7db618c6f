"""The CPU cores, memory, GPUs and compiled CPU kernels of this process. torch is imported only if there is a GPU."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from submission.gpus import has_gpu_device

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores(quota_file: Path = _CPU_QUOTA) -> int:
    """Counts the physical cores, limited by the process's affinity and its container's CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = quota_file.read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def free_memory() -> int:
    """Returns the bytes that are free where the embedded engine computes: on the GPU, or else within the container."""
    if gpu_count():
        import torch

        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        free = min(free, int(_MEMORY_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(1, free)


def gpu_count() -> int:
    if not has_gpu_device():
        return 0
    import torch

    return torch.cuda.device_count()


def has_cpu_kernels() -> bool:
    """Checks for the native kernels, which need a C compiler at installation and AVX2 at run time."""
    try:
        from serving import _kernels
    except ImportError:
        return False
    return _kernels.supported()
