"""Pod placement on a cluster, and serving classes: the sizes of predictor pod that a platform offers."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from submission.base_model import FrozenModel, Integer, Number

LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"  # a DNS label, not a Kubernetes label
ObjectName = Annotated[str, Field(pattern=rf"^{LABEL}(\.{LABEL})*$", max_length=253)]
Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str]

# Maps a GPU's usable GiB to its nominal size, which earlier releases used as the default and so recorded.
_NOMINAL_GIB: dict[float, float] = {22: 24, 44: 48, 79: 80}
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|ACCESS_KEY|API_KEY)(_|$)")
_RESERVED_VARIABLES = ("PYTHONPATH", "STORAGE_URI", "HOME", "TMPDIR", "SLIPWAY_PREDICTOR")


class Toleration(FrozenModel):
    """A Kubernetes toleration."""

    key: str | None = Field(None, description="The taint's key.")
    operator: Literal["Exists", "Equal"] = Field("Equal", description="How the value is compared.")
    value: str | None = Field(None, description="The taint's value.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        None, description="The taint's effect."
    )

    @model_validator(mode="after")
    def _validate_operator(self) -> Self:
        if self.operator == "Exists" and self.value is not None:
            raise ValueError("operator Exists takes no value")
        if self.operator == "Equal" and not self.key:
            raise ValueError("needs a key, or operator: Exists")
        return self


class Placement(FrozenModel):
    """A pod's node constraints and extra environment variables."""

    node_selector: dict[str, str] = Field({}, description="Labels that the node must have.")
    tolerations: tuple[Toleration, ...] = Field((), description="Kubernetes tolerations.")
    env: Variables = Field({}, description="Extra environment variables; never secrets.")

    @field_validator("env")
    @classmethod
    def _validate_env(cls, variables: dict[str, str]) -> dict[str, str]:
        for name in variables:
            if _SECRET_VARIABLE.search(name.upper()):
                raise ValueError(f"{name} looks like a secret, and these values appear in previews and in state")
            if name in _RESERVED_VARIABLES:
                raise ValueError(f"{name} is reserved by Slipway or KServe")
        return variables


class ServingClass(Placement):
    """One size of predictor pod. A submission gets the smallest that fits; a change rolls its endpoints."""

    name: str = Field(pattern=rf"^{LABEL}$", description="A unique name.")
    gpus: Integer = Field(1, ge=0, le=16, description="GPUs of one node that share the model.")
    gpu_memory_gib: Number = Field(22, gt=0, description="Per GPU, as CUDA reports: L4 22, L40S 44, H100 79.")
    gpu_resource: str = Field("nvidia.com/gpu", pattern=r"^\S+/\S+$", description="The device plugin's resource name.")
    cpus: Number = Field(4, ge=0.001, description="CPU request and limit.")
    memory_gib: Number = Field(32, gt=0, description="The pod's memory.")
    runtime_class: ObjectName | None = Field(None, description="The pod's RuntimeClass, such as `nvidia`.")
    # It is never stored, so that a new price changes no stack.
    price_per_hour: Number | None = Field(None, ge=0, exclude=True, description="One pod's cost, for `slipway usage`.")

    @property
    def capacity_bytes(self) -> int:
        return int((self.gpus * self.gpu_memory_gib if self.gpus else self.memory_gib) * 2**30)

    def is_correction_of(self, earlier: "ServingClass") -> bool:
        """Returns whether the only difference is that `earlier` has the nominal GPU memory, and this the usable."""
        nominal = {"gpu_memory_gib": _NOMINAL_GIB.get(self.gpu_memory_gib)}
        return earlier.model_dump() == self.model_dump() | nominal

    def revision_settings(self) -> dict[str, Any]:
        """Returns the non-default settings. The default GPU memory counts as 24, as in stored revisions."""
        settings = self.model_dump(mode="json", exclude_defaults=True, exclude={"gpu_memory_gib"})
        return settings if self.gpu_memory_gib == 24 else settings | {"gpu_memory_gib": float(self.gpu_memory_gib)}


DEFAULT_CLASSES = (
    ServingClass(name="small", gpu_memory_gib=22),
    ServingClass(name="medium", gpu_memory_gib=44),
    ServingClass(name="large", gpu_memory_gib=79, memory_gib=64),
    ServingClass(name="large-2", gpus=2, gpu_memory_gib=79, cpus=8, memory_gib=128),
    ServingClass(name="large-4", gpus=4, gpu_memory_gib=79, cpus=16, memory_gib=256),
)
