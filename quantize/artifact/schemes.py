"""Chooses how a profile quantizes each Linear weight, and writes the matching compressed-tensors config."""

from dataclasses import dataclass
from typing import Any, Literal

from quantize.architectures import architecture_of
from quantize.checkpoint import Checkpoint
from quantize.formats.tensors import Shape, Tensor
from submission.errors import RefusedError
from submission.spec import Profile

# How quantized values are stored. The packed codes put 8-bit or 4-bit integers into 32-bit words.
Code = Literal["int8", "packed8", "packed4", "fp8"]

_CODES: dict[Profile, Code] = {"w8a16": "packed8", "w8a8": "int8", "fp8": "fp8", "w4a16": "packed4"}
_FORMATS = {"int8": "int-quantized", "fp8": "float-quantized", "packed8": "pack-quantized", "packed4": "pack-quantized"}
_GROUP_SIZES = (128, 64, 32)
_EXPERTS = ".experts."


@dataclass(frozen=True)
class Scheme:
    """The quantized format of one weight."""

    code: Code
    # The number of columns that share a scale, or None for a whole row.
    group: int | None = None

    @property
    def packed(self) -> bool:
        return self.code in ("packed8", "packed4")

    @property
    def bits(self) -> int:
        return 4 if self.code == "packed4" else 8

    @property
    def column_multiple(self) -> int:
        """The number of columns that must stay together, since they share a scale or a packed word."""
        return self.group or (32 // self.bits if self.packed else 1)

    def stored(self, name: str, tensor: Tensor) -> list[tuple[str, str, Shape]]:
        """Returns the name, dtype and shape of each tensor that a weight becomes, in the order of writing."""
        rows, columns = tensor.shape
        scales = (f"{name}_scale", tensor.dtype, (rows, columns // (self.group or columns)))
        if self.packed:
            words = (f"{name}_packed", "I32", (rows, columns * self.bits // 32))
            return [(f"{name}_shape", "I64", (2,)), words, scales]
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
    if profile == "none" or not checkpoint.linear:
        return {}
    columns = {name: checkpoint.tensors[name].shape[1] for name in sorted(checkpoint.linear)}
    group = next((size for size in _GROUP_SIZES if all(n % size == 0 for n in columns.values())), _GROUP_SIZES[-1])
    scheme = Scheme(_CODES[profile], group if profile == "w4a16" else None)
    # transformers loads experts only from packed or fp8 weights, so under w8a8 they keep 16-bit activations.
    expert_scheme = Scheme("packed8") if profile == "w8a8" else scheme
    schemes = {name: expert_scheme if _EXPERTS in name else scheme for name in columns}
    for name, count in columns.items():
        if count % (multiple := schemes[name].column_multiple):
            raise RefusedError(
                f"{checkpoint.config.label}: {name} has {count:,} columns, and {profile} needs a multiple of "
                f"{multiple}. Choose the profile fp8 or none."
            )
    return schemes


def quantization_config(checkpoint: Checkpoint, schemes: dict[str, Scheme]) -> dict[str, Any]:
    main = schemes[min(schemes, key=lambda name: _EXPERTS in name)]
    groups = [main.config_group(["Linear"])]
    groups += [other.config_group([r"re:.*\.experts\..*"]) for other in set(schemes.values()) - {main}]
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMATS[main.code] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(architecture_of(checkpoint.config).ignored),
    }
