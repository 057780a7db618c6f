"""Detects this machine's GPUs without importing torch."""

import csv
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from submission.base_model import FrozenModel

# NVIDIA's driver on Linux and under WSL, and AMD's.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_FIELDS = "index,uuid,name,memory.total,memory.free,compute_cap"
_QUERY = ("nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits")


@dataclass(frozen=True)
class Gpu:
    # Its number in the order of the PCI bus.
    index: int
    name: str
    total_bytes: int
    free_bytes: int
    # Such as 90 for an H100.
    capability: int


class GpuNeed(FrozenModel):
    """The memory that an engine on this machine needs on each of its GPUs, in bytes."""

    count: int
    # For everything but the KV cache.
    fixed: int
    # A KV cache for one request of the maximum length, and one for a full load.
    least_cache: int
    wanted_cache: int


def has_gpu_device() -> bool:
    return any(Path(device).exists() for device in _GPU_DEVICES)


def nvidia_gpus() -> list[Gpu]:
    """Lists the GPUs that `nvidia-smi` can measure and `CUDA_VISIBLE_DEVICES` allows."""
    try:
        output = subprocess.run(_QUERY, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")

    def is_visible(index: str, uuid: str) -> bool:
        names = [name.strip() for name in (index if allowed is None else allowed).split(",")]
        return any(name == index or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)

    return [
        Gpu(
            int(index),
            name.removeprefix("NVIDIA "),
            int(total) * 2**20,
            int(free) * 2**20,
            int(version.replace(".", "")),
        )
        for index, uuid, name, total, free, version in csv.reader(output.strip().splitlines(), skipinitialspace=True)
        if is_visible(index, uuid) and total.isdigit() and free.isdigit()
    ]
