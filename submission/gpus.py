"""Detects this machine's GPUs without importing torch."""

from pathlib import Path

# NVIDIA's driver on Linux and under WSL, and AMD's.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


def has_gpu_device() -> bool:
    return any(Path(device).exists() for device in _GPU_DEVICES)
