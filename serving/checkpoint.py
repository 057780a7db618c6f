"""An artifact's config and tensors, read with numpy alone, and the profiles' packing undone."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantize.architectures.families import context_of
from serving.following import Following
from storage.manifest import Outline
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
_SINGLE = "model.safetensors"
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
    """A tensor is `values`, times `scales` if it is quantized: one for each row and group of columns.

    Quantized values of type "U8" have 128 added.
    """

    values: NDArray[Any]
    # As safetensors names it.
    dtype: str
    scales: Floats | None = None

    def floats(self) -> Floats:
        values = to_floats(self.values, self.dtype)
        if self.scales is None:
            return values
        values = values - 128 if self.dtype == "U8" else values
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
        self._headers: dict[str, dict[str, _Place]] = {}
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
        return sum(prod(self._place(name).shape) for name in self._shards)

    def names(self) -> list[str]:
        """The tensors of the model as it was before quantizing."""
        return [name.removesuffix("_packed") for name in self._shards if not _COMPANION.fullmatch(name)]

    def __contains__(self, name: str) -> bool:
        return name in self._shards or f"{name}_packed" in self._shards

    def parts(self, name: str) -> dict[str, Weight]:
        """The stored tensors of a quantized weight, by the last part of their names. Empty for any other."""
        module = name.removesuffix("weight")
        stored = [part for part in _PARTS if module + part in self._shards and f"{name}_scale" in self._shards]
        return {part: self._read(module + part) for part in stored}

    def weight(self, name: str, mapped: bool = False) -> Weight:
        """With `mapped`, the values may be a read-only view of the file, and may still be offset as "U8"."""
        scale = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self._shards), None)
        if scale is None or not name.endswith(".weight"):
            return self._read(name, mapped)
        scales = self._read(scale).floats()
        if self.config.get("quantization_config", {}).get("quant_method") == "fp8":
            return Weight(self._by_blocks(self._read(name).values, scales), "F32")
        if f"{name}_packed" in self._shards:
            columns = int(self._read(f"{name}_shape").values[1])
            packed = self._read(f"{name}_packed", mapped).values
            if mapped and 4 * packed.shape[1] == columns:
                return Weight(packed.view(np.uint8), "U8", scales)
            return Weight(_unpack(packed, columns), "I8", scales)
        stored = self._read(name, mapped)
        if stored.dtype == "F8_E4M3":
            return Weight(_float8_as_bfloat16()[stored.values], "BF16", scales)
        return Weight(stored.values, stored.dtype, scales)

    def _by_blocks(self, codes: NDArray[np.uint8], scales: Floats) -> Floats:
        rows, columns = self.config["quantization_config"].get("weight_block_size") or codes.shape
        values = to_floats(_float8_as_bfloat16()[codes], "BF16")
        for number, of_a_row in enumerate(scales.reshape(-(-len(codes) // rows), -1)):
            values[number * rows : (number + 1) * rows] *= of_a_row.repeat(columns)[: codes.shape[1]]
        return values

    def as_they_arrive(self, modules: Sequence[str]) -> Iterator[str]:
        """Each of `modules`, once its tensors can be read without waiting."""
        return iter(modules)

    def release(self, module: str) -> None:
        """One of those modules will not be read again. Nor will anything outside them."""

    def _place(self, name: str) -> _Place:
        if name not in self._shards or name not in (places := self._places_in(self._shards[name])):
            raise RefusedError(f"The artifact in {self.folder} has no tensor {name}. Build it again.")
        return places[name]

    def _read(self, name: str, mapped: bool = False) -> Weight:
        place = self._place(name)
        kind, count = _DTYPES[place.dtype], prod(place.shape)
        if mapped and count and place.offset % np.dtype(kind).itemsize == 0:
            values: NDArray[Any] = np.asarray(np.memmap(place.path, kind, "r", place.offset, count))
        else:
            values = np.fromfile(place.path, kind, count, offset=place.offset)
        return Weight(values.reshape(place.shape), place.dtype)

    @cached_property
    def _shards(self) -> dict[str, str]:
        """By tensor."""
        index = read_json(self.folder / "model.safetensors.index.json")
        return index["weight_map"] if index else dict.fromkeys(self._places_in(_SINGLE), _SINGLE)

    def _places_in(self, shard: str) -> dict[str, _Place]:
        if shard not in self._headers:
            with (self.folder / shard).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            self._headers[shard] = {
                name: _Place(self.folder / shard, 8 + length + entry["data_offsets"][0], entry["dtype"], entry["shape"])
                for name, entry in header.items()
            }
        return self._headers[shard]


class ArrivingCheckpoint(Checkpoint):
    """Of a build that still runs. Reading a tensor waits for its shard."""

    def __init__(self, following: Following, outline: Outline) -> None:
        self.folder, self.config, self._headers = following.folder, json.loads(outline.config), {}
        self._following, self._shards = following, outline.shards
        self._needs: dict[str, set[str]] = {}

    def as_they_arrive(self, modules: Sequence[str]) -> Iterator[str]:
        needs = {each: {file for name, file in self._shards.items() if name.startswith(f"{each}.")} for each in modules}
        self._needs = dict(needs)
        return self._following.as_they_arrive(needs)

    def release(self, module: str) -> None:
        for shard in self._needs.pop(module).difference(*self._needs.copy().values()):
            self._following.release(shard)

    def _places_in(self, shard: str) -> dict[str, _Place]:
        next(self._following.as_they_arrive({shard: [shard]}))
        return super()._places_in(shard)


def _unpack(packed: NDArray[np.int32], columns: int) -> NDArray[np.int8]:
    """Packing added 128 or 8 to each value, and filled the low bits first."""
    stored = packed.view(np.uint8)
    bits = 8 if stored.shape[1] >= columns else 4
    if bits == 4:
        pairs = stored.astype("<u2")
        stored = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    signed = np.subtract(stored, 1 << (bits - 1), out=stored if stored.flags.writeable else None)
    return signed.view(np.int8)[:, :columns]


@cache
def _float8_as_bfloat16() -> NDArray[np.uint16]:
    """A table from the bits of each E4M3 number to those of the same number in bfloat16."""
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, (codes & 7) / 8
    values = np.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    values[127] = np.nan
    return (np.concatenate([values, -values]).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
