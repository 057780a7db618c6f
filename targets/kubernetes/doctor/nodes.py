"""Checks that the nodes can run each serving class, as far as their labels tell."""

from collections.abc import Iterator

from submission.errors import SlipwayError
from submission.platform import Platform
from submission.settings.placement import ServingClass
from targets.kubernetes.client.api import Api
from targets.kubernetes.manifests.inference_service import scratch_for
from targets.kubernetes.manifests.pods import GIB
from targets.kubernetes.naming import Manifest

# NVIDIA's GPU feature discovery sets these. The driver's label has had two names.
_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")
_MEMORY_MIB_LABEL = "nvidia.com/gpu.memory"


def check(api: Api, platform: Platform) -> str:
    """Raises if a node's disk, driver or GPU is unsuitable. A class may have no node: an autoscaler can add one."""
    nodes, problems, absent = api.find("Node"), [], []
    for serving_class in platform.serving_classes:
        chosen = [node for node in nodes if _can_schedule(node, serving_class)]
        absent += [] if chosen else [serving_class.name]
        # The scheduler passes over a node whose disk is too small, but not one with the wrong driver or GPU.
        disks = [_allocatable(node, "ephemeral-storage") for node in chosen]
        weights = serving_class.capacity_bytes * 3 // 4
        needed = weights + scratch_for(weights)
        if serving_class.gpus and disks and max(disks) < needed:
            problems.append(
                f"the nodes of the class {serving_class.name} offer {max(disks) / GIB:.0f} GiB of disk, and a model "
                f"that fills it needs {needed / GIB:.0f} GiB beside the image"
            )
        problems += [problem for node in chosen for problem in _gpu_problems(node, serving_class, platform)][:1]
    if problems:
        text = "; ".join(dict.fromkeys(problems))
        raise SlipwayError(f"{text[0].upper()}{text[1:]}.")
    return f"{len(nodes)} in all" + (f"; none at present for the class {', '.join(absent)}" if absent else "")


def _gpu_problems(node: Manifest, serving_class: ServingClass, platform: Platform) -> Iterator[str]:
    name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
    driver = next((labels[key] for key in _DRIVER_LABELS if key in labels), "")
    memory = labels.get(_MEMORY_MIB_LABEL, "")
    if serving_class.gpus and driver.isdecimal() and int(driver) < (oldest := platform.cluster.oldest_driver):
        yield f"{name} has NVIDIA driver {driver}, and the serving image needs {oldest} (cluster.oldest_driver)"
    if serving_class.gpus and memory.isdecimal() and int(memory) / 1024 < serving_class.gpu_memory_gib:
        yield (
            f"the class {serving_class.name} counts on {serving_class.gpu_memory_gib:g} GiB a GPU and may run on "
            f"{name}, whose GPUs have {int(memory) / 1024:.1f}: correct its gpu_memory_gib or its node_selector"
        )


def _can_schedule(node: Manifest, serving_class: ServingClass) -> bool:
    is_selected = serving_class.node_selector.items() <= node["metadata"].get("labels", {}).items()
    return bool(is_selected) and _allocatable(node, serving_class.gpu_resource) >= serving_class.gpus


def _allocatable(node: Manifest, resource: str) -> int:
    from kubernetes.utils import parse_quantity

    return int(parse_quantity(node.get("status", {}).get("allocatable", {}).get(resource, 0)))
