"""What each profile makes of a Linear weight, and how config.json says so in compressed-tensors' terms."""

from dataclasses import dataclass
from typing import Any, Literal

from quantize.architectures import ignored_modules
from quantize.checkpoint import Checkpoint
from quantize.tensors import Shape, Tensor
from submission.errors import RefusedError
from submission.spec import Profile

Code = Literal["int8", "packed8", "packed4", "fp8"]

_CODES: dict[Profile, Code] = {"w8a16": "packed8", "w8a8": "int8", "fp8": "fp8", "w4a16": "packed4"}
_FORMATS = {"int8": "int-quantized", "fp8": "float-quantized", "packed8": "pack-quantized", "packed4": "pack-quantized"}
_GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Scheme:
    code: Code
    # The columns that share a scale; None for the whole row.
    group: int | None = None

    @property
    def packed(self) -> bool:
        return self.code in ("packed8", "packed4")

    @property
    def bits(self) -> int:
        return 4 if self.code == "packed4" else 8

    def stored(self, name: str, tensor: Tensor) -> list[tuple[str, str, Shape]]:
        """The name, dtype and shape of each tensor that a weight becomes, in the order in which they are written."""
        rows, columns = tensor.shape
        scales = (f"{name}_scale", tensor.dtype, (rows, columns // (self.group or columns)))
        if self.packed:
            return [
                (f"{name}_shape", "I64", (2,)),
                (f"{name}_packed", "I32", (rows, columns * self.bits // 32)),
                scales,
            ]
        return [(name, "I8" if self.code == "int8" else "F8_E4M3", tensor.shape), scales]

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        common = {"num_bits": self.bits, "type": "float" if self.code == "fp8" else "int", "symmetric": True}
        layout = {"strategy": "group", "group_size": self.group} if self.group else {"strategy": "channel"}
        return {
            "targets": targets,
            "format": _FORMATS[self.code],
            "weights": common | layout | {"dynamic": False},
            "input_activations": None if self.packed else common | {"strategy": "token", "dynamic": True},
        }


def choose_schemes(checkpoint: Checkpoint, profile: Profile) -> dict[str, Scheme]:
    """The scheme of each tensor that is quantized."""
    if profile == "none":
        return {}
    columns = {name: checkpoint.tensors[name].shape[1] for name in sorted(checkpoint.linear)}
    scheme = Scheme(_CODES[profile])
    if scheme.packed:
        multiple = _GROUPS[-1] if profile == "w4a16" else 4
        if odd := [name for name, count in columns.items() if count % multiple]:
            raise RefusedError(
                f"{checkpoint.config.label}: {odd[0]} has {columns[odd[0]]:,} columns, and {profile} needs a multiple "
                f"of {multiple}. Choose the profile w8a8, fp8 or none."
            )
    if profile == "w4a16":
        scheme = Scheme("packed4", next(group for group in _GROUPS if all(n % group == 0 for n in columns.values())))
    return dict.fromkeys(columns, scheme)


def quantization_config(checkpoint: Checkpoint, schemes: dict[str, Scheme]) -> dict[str, Any]:
    scheme = next(iter(schemes.values()))
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMATS[scheme.code],
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme.config_group(["Linear"])},
        "ignore": ignored_modules(checkpoint.config),
    }
