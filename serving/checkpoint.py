"""An artifact's config and tensors, read with numpy alone, and the profiles' packing undone."""

import json
import re
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize.architectures.families import context_of
from submission.errors import RefusedError

Floats = NDArray[np.float32]

# numpy has neither bfloat16 nor float8, so those are held as their bits.
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": np.uint16,
    "F8_E4M3": np.uint8,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}
# The other tensors of a quantized module. Activations and the cache are never quantized here.
_COMPANION = re.compile(
    r".*\.(weight_(scale(_inv)?|shape|zero_point|global_scale)|(input|output|activation|[kvq]|kv)_(scale|zero_point|global_scale))"
)
_PARTS = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_global_scale")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise RefusedError(f"{path} cannot be read: {error}") from None
    if not isinstance(document, dict):
        raise RefusedError(f"{path} must hold a JSON object.")
    return document


@dataclass(frozen=True)
class Weight:
    """A tensor is `values`, times `scales` if it is quantized: one for each row and group of columns."""

    values: NDArray[Any]
    # As safetensors names it.
    dtype: str
    scales: Floats | None = None

    def floats(self) -> Floats:
        values = to_floats(self.values, self.dtype)
        if self.scales is None:
            return values
        scaled: Floats = (values.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(values.shape)
        return scaled


def to_floats(values: NDArray[Any], dtype: str) -> Floats:
    if dtype == "BF16":
        widened: Floats = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return widened
    return values.astype(np.float32, copy=False)


@dataclass(frozen=True)
class _Place:
    path: Path
    offset: int
    dtype: str
    shape: list[int]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        if not self.config:
            raise RefusedError(f"{folder} has no config.json. Build the artifact again.")

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, if it says."""
        return context_of(self.config)

    @property
    def parameters(self) -> int:
        """As stored, so packed weights count for less."""
        return sum(prod(place.shape) for place in self._places.values())

    def names(self) -> list[str]:
        """The tensors of the model as it was before quantizing."""
        return [name.removesuffix("_packed") for name in self._places if not _COMPANION.fullmatch(name)]

    def __contains__(self, name: str) -> bool:
        return name in self._places or f"{name}_packed" in self._places

    def parts(self, name: str) -> dict[str, Weight]:
        """The stored tensors of a quantized weight, by the last part of their names. Empty for any other."""
        module = name.removesuffix("weight")
        stored = [part for part in _PARTS if module + part in self._places and f"{name}_scale" in self._places]
        return {part: self._read(module + part) for part in stored}

    def weight(self, name: str) -> Weight:
        scale = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self._places), None)
        if scale is None or not name.endswith(".weight"):
            return self._read(name)
        scales = self._read(scale).floats()
        if self.config.get("quantization_config", {}).get("quant_method") == "fp8":
            return Weight(self._by_blocks(self._read(name).values, scales), "F32")
        if f"{name}_packed" in self._places:
            columns = int(self._read(f"{name}_shape").values[1])
            return Weight(_unpack(self._read(f"{name}_packed").values, columns), "I8", scales)
        stored = self._read(name)
        if stored.dtype == "F8_E4M3":
            return Weight(_float8_as_bfloat16()[stored.values], "BF16", scales)
        return Weight(stored.values, stored.dtype, scales)

    def _by_blocks(self, codes: NDArray[np.uint8], scales: Floats) -> Floats:
        rows, columns = self.config["quantization_config"].get("weight_block_size") or codes.shape
        values = to_floats(_float8_as_bfloat16()[codes], "BF16")
        for number, of_a_row in enumerate(scales.reshape(-(-len(codes) // rows), -1)):
            values[number * rows : (number + 1) * rows] *= of_a_row.repeat(columns)[: codes.shape[1]]
        return values

    def _place(self, name: str) -> _Place:
        if name not in self._places:
            raise RefusedError(f"The artifact in {self.folder} has no tensor {name}. Build it again.")
        return self._places[name]

    def _read(self, name: str) -> Weight:
        place = self._place(name)
        values: NDArray[Any] = np.fromfile(place.path, _DTYPES[place.dtype], prod(place.shape), offset=place.offset)
        return Weight(values.reshape(place.shape), place.dtype)

    @cached_property
    def _places(self) -> dict[str, _Place]:
        index = read_json(self.folder / "model.safetensors.index.json")
        places = {}
        for shard in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
            with (self.folder / shard).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = 8 + length + entry["data_offsets"][0]
                places[name] = _Place(self.folder / shard, offset, entry["dtype"], entry["shape"])
        return places


def _unpack(packed: NDArray[np.int32], columns: int) -> NDArray[np.int8]:
    """Packing added 128 or 8 to each value, and filled the low bits first."""
    stored = packed.view(np.uint8)
    bits = 8 if stored.shape[1] >= columns else 4
    if bits == 4:
        pairs = stored.astype("<u2")
        stored = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    stored -= 1 << (bits - 1)
    return stored.view(np.int8)[:, :columns]


@cache
def _float8_as_bfloat16() -> NDArray[np.uint16]:
    """A table from the bits of each E4M3 number to those of the same number in bfloat16."""
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, (codes & 7) / 8
    values = np.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    values[127] = np.nan
    return (np.concatenate([values, -values]).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
