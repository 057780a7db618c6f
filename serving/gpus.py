"""Whether torch can use the GPUs that this process was given, and if not, why."""

import logging
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

from serving.hardware import has_gpu_device
from submission.errors import SlipwayError
from submission.settings.serving import Serving

log = logging.getLogger(__name__)

_DRIVER = Path("/proc/driver/nvidia/version")
# NVIDIA's first driver for each major version of CUDA.
_FIRST_DRIVERS = {"12": 525, "13": 580}
# What images put in NVIDIA_VISIBLE_DEVICES. The device plugin puts there the GPUs that it gives a pod.
_NONE_NAMED = ("", "all", "none", "void")


def check_gpus(serving: Serving) -> None:
    """A pod must use its GPUs, and so must a vLLM that is built for them. Elsewhere the CPU will do, with a warning."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    if not has_gpu_device():
        if in_pod and os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in _NONE_NAMED:
            raise SlipwayError(
                "The pod was given GPUs, but its container has no GPU device. Set the serving class's runtime_class "
                "(usually nvidia), or make NVIDIA's runtime the node's default."
            )
        return
    if fault := _fault():
        # A vLLM in another Python, or at a url, has a torch of its own.
        shares_torch = serving.engine != "vllm" or (serving.starts_vllm and not serving.vllm.python)
        if shares_torch and (in_pod or (serving.starts_vllm and _is_built_for_gpus())):
            raise SlipwayError(f"torch cannot use the GPUs: {fault}")
        log.warning("torch cannot use the GPUs, and computes on the CPU: %s", fault)


def usable_capabilities() -> list[int]:
    """Of each NVIDIA GPU that torch can reach, such as 90 for an H100. It takes none of their memory."""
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


def _fault() -> str | None:
    """The cause and its remedy. torch counts GPUs even where it cannot use them, so CUDA is started to find out."""
    import torch

    if not _is_built_for_gpus():
        return f"torch {torch.__version__} is built for CPUs only. Use an image or environment with a build for GPUs."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        return _old_driver(torch.version.cuda) or f"{cause}. Check the GPUs and their driver."
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    if built and (oldest := min(usable_capabilities())) < min(built):
        return (
            f"one has compute capability {oldest / 10}, and torch {torch.__version__} needs {min(built) / 10} or more. "
            "Use newer GPUs."
        )
    return None


def _old_driver(cuda: str | None) -> str | None:
    needed = _FIRST_DRIVERS.get((cuda or "").partition(".")[0], 0)
    with suppress(OSError):
        if (found := re.search(r"\s(\d{3,})\.[\d.]+", _DRIVER.read_text())) and int(found[1]) < needed:
            return (
                f"the NVIDIA driver is {found[0].strip()}, and torch's CUDA {cuda} needs {needed} or later. "
                "Upgrade the driver, or use an image or environment that is built for an older CUDA."
            )
    return None
