"""The startup check that torch can use this process's GPUs, with a diagnosis when it cannot."""

import logging
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

from submission.errors import SlipwayError
from submission.gpus import has_gpu_device
from submission.settings.serving import ServingSettings

log = logging.getLogger(__name__)

_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")
# The oldest NVIDIA driver that each major version of CUDA supports.
_MIN_DRIVERS = {"12": 525, "13": 580}
# Images' defaults for NVIDIA_VISIBLE_DEVICES. Any other value means that the device plugin gave the pod GPUs.
_UNASSIGNED = ("", "all", "none", "void")


def check_gpus(serving: ServingSettings) -> None:
    """Raises if a pod, or a GPU build of vLLM, cannot use its GPUs. Otherwise unusable GPUs only get a warning."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    if not has_gpu_device():
        if in_pod and os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in _UNASSIGNED:
            raise SlipwayError(
                "The pod was given GPUs, but its container has no GPU device. Set the serving class's runtime_class "
                "(usually nvidia), or make NVIDIA's runtime the node's default."
            )
        return
    if problem := _diagnose_cuda():
        # A vLLM in another Python, or at a url, has a torch of its own.
        shares_torch = serving.engine != "vllm" or (serving.starts_vllm and not serving.vllm.python)
        if shares_torch and (in_pod or (serving.starts_vllm and _is_built_for_gpus())):
            raise SlipwayError(f"torch cannot use the GPUs: {problem}")
        log.warning("torch cannot use the GPUs, and computes on the CPU: %s", problem)


def compute_capabilities() -> list[int]:
    """Returns the compute capability of each usable NVIDIA GPU, such as 90 for an H100, without using its memory."""
    if not has_gpu_device():
        return []
    import torch

    if not (torch.version.cuda and torch.cuda.is_available()):
        return []
    versions = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [10 * major + minor for major, minor in versions]


def _is_built_for_gpus() -> bool:
    import torch

    return bool(torch.version.cuda or torch.version.hip)


def _diagnose_cuda() -> str | None:
    """Returns why CUDA fails and what to do. It initializes CUDA, since torch also counts GPUs that it cannot use."""
    import torch

    if not _is_built_for_gpus():
        return f"torch {torch.__version__} is built for CPUs only. Use an image or environment with a build for GPUs."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        return _diagnose_old_driver(torch.version.cuda) or f"{cause}. Check the GPUs and their driver."
    supported = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    if supported and (oldest := min(compute_capabilities()) / 10) < (needed := min(supported) / 10):
        version = torch.__version__
        return f"one has compute capability {oldest}, and torch {version} needs {needed} or more. Use newer GPUs."
    return None


def _diagnose_old_driver(cuda: str | None) -> str | None:
    needed = _MIN_DRIVERS.get((cuda or "").partition(".")[0], 0)
    with suppress(OSError):
        if (found := re.search(r"\s(\d{3,})\.[\d.]+", _DRIVER_VERSION_FILE.read_text())) and int(found[1]) < needed:
            return (
                f"the NVIDIA driver is {found[0].strip()}, and torch's CUDA {cuda} needs {needed} or later. "
                "Upgrade the driver, or use an image or environment that is built for an older CUDA."
            )
    return None
