"""The platform file's sections that only the cluster target reads."""

from typing import Any

from submission.model import Model, Real, Whole


class ServingClass(Model):
    name: str
    gpus: Whole = 1
    gpu_memory_gib: Real = 24
    # The pod's memory; in a class without GPUs, the model must fit in it.
    memory_gib: Real = 32

    @property
    def capacity_bytes(self) -> int:
        return int((self.gpus * self.gpu_memory_gib if self.gpus else self.memory_gib) * 2**30)


DEFAULT_CLASSES = (
    ServingClass(name="small", gpu_memory_gib=24),
    ServingClass(name="medium", gpu_memory_gib=48),
    ServingClass(name="large", gpu_memory_gib=80),
    ServingClass(name="large-2", gpus=2, gpu_memory_gib=80),
    ServingClass(name="large-4", gpus=4, gpu_memory_gib=80),
)


class RouteSettings(Model):
    host: str | None = None


class Cluster(Model):
    context: str | None = None

    def pod_settings(self) -> dict[str, Any]:
        """What changes the predictor's pod, and so makes a new revision."""
        return {}
