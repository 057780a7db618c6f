"""What this process may compute on, found without importing torch where the answer is plain."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# NVIDIA's driver on Linux and under WSL, and AMD's.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


def usable_cores(quota_file: Path = _CPU_QUOTA) -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = quota_file.read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def has_gpu_device() -> bool:
    return any(Path(device).exists() for device in _GPU_DEVICES)


def gpu_count() -> int:
    if not has_gpu_device():
        return 0
    import torch

    return torch.cuda.device_count()


def have_kernels() -> bool:
    """The native kernels are built at installation, where there is a C compiler, and need AVX2."""
    try:
        from serving import _kernels
    except ImportError:
        return False
    return _kernels.supported()
