"""A numpy-only reader of an artifact's config and safetensors files, which also unpacks quantized weights."""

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

from quantize.architectures.families import max_context
from serving.artifacts.shard_downloader import ShardDownloader
from storage.manifest import ArtifactOutline
from submission.errors import RefusedError

Floats = NDArray[np.float32]

# numpy has neither bfloat16 nor float8, so their raw bits are held as unsigned integers.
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
# The scales, shapes and zero points of a quantized module. Activations and the KV cache are never quantized here.
_QUANTIZATION_TENSOR = re.compile(
    r".*\.(weight_(scale(_inv)?|shape|zero_point|global_scale)|(input|output|activation|[kvq]|kv)_(scale|zero_point|global_scale))"
)
_SINGLE_SHARD = "model.safetensors"
_WEIGHT_PARTS = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_global_scale")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dict if the file does not exist."""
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
class StoredTensor:
    """A tensor as stored. If it is quantized, its real values are `values` times `scales`.

    There is a scale for each row and group of columns. Quantized values of dtype "U8" are offset by 128.
    """

    values: NDArray[Any]
    dtype: str  # safetensors' name, such as "BF16"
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
class _TensorLocation:
    path: Path
    offset: int
    dtype: str
    shape: list[int]


class ArtifactCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._headers: dict[str, dict[str, _TensorLocation]] = {}
        self.config = read_json(folder / "config.json")
        if not self.config:
            raise RefusedError(f"{folder} has no config.json. Build the artifact again.")

    @property
    def context(self) -> int | None:
        """Returns the model's context length, if its config gives one."""
        return max_context(self.config)

    @property
    def parameters(self) -> int:
        """Counts the stored values, so packed weights count for less than the parameters that they hold."""
        return sum(prod(self._locate(name).shape) for name in self._weight_map)

    def names(self) -> list[str]:
        """Returns the names that the tensors had before quantization."""
        return [name.removesuffix("_packed") for name in self._weight_map if not _QUANTIZATION_TENSOR.fullmatch(name)]

    def headers(self) -> list[tuple[str, str, list[int]]]:
        """Returns the name, dtype and sizes of every stored tensor."""
        locations = {name: self._locate(name) for name in self._weight_map}
        return [(name, location.dtype, location.shape) for name, location in locations.items()]

    def __contains__(self, name: str) -> bool:
        return name in self._weight_map or f"{name}_packed" in self._weight_map

    def parts(self, name: str) -> dict[str, StoredTensor]:
        """Returns a quantized weight's stored tensors by name suffix, or an empty dict for any other weight."""
        if f"{name}_scale" not in self._weight_map:
            return {}
        module = name.removesuffix("weight")
        return {part: self._read(module + part) for part in _WEIGHT_PARTS if module + part in self._weight_map}

    def weight(self, name: str, mapped: bool = False) -> StoredTensor:
        """Reads a weight. With `mapped`, its values may be a read-only memory map, and may still be offset ("U8")."""
        scale = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self._weight_map), None)
        if scale is None or not name.endswith(".weight"):
            return self._read(name, mapped)
        scales = self._read(scale).floats()
        if self.config.get("quantization_config", {}).get("quant_method") == "fp8":
            return StoredTensor(self._dequantize_blocks(self._read(name).values, scales), "F32")
        if f"{name}_packed" in self._weight_map:
            columns = int(self._read(f"{name}_shape").values[1])
            packed = self._read(f"{name}_packed", mapped).values
            if mapped and 4 * packed.shape[1] == columns:
                return StoredTensor(packed.view(np.uint8), "U8", scales)
            return StoredTensor(_unpack(packed, columns), "I8", scales)
        stored = self._read(name, mapped)
        if stored.dtype == "F8_E4M3":
            return StoredTensor(_float8_as_bfloat16()[stored.values], "BF16", scales)
        return StoredTensor(stored.values, stored.dtype, scales)

    def _dequantize_blocks(self, codes: NDArray[np.uint8], scales: Floats) -> Floats:
        rows, columns = self.config["quantization_config"].get("weight_block_size") or codes.shape
        values = to_floats(_float8_as_bfloat16()[codes], "BF16")
        for number, row_scales in enumerate(scales.reshape(-(-len(codes) // rows), -1)):
            values[number * rows : (number + 1) * rows] *= row_scales.repeat(columns)[: codes.shape[1]]
        return values

    def iter_ready(self, modules: Sequence[str]) -> Iterator[str]:
        """Yields each of `modules` as soon as its tensors can be read without waiting."""
        return iter(modules)

    def release(self, module: str) -> None:
        """Lets a loaded module's shards be deleted. After that, only `iter_ready`'s other modules can be read."""

    def _locate(self, name: str) -> _TensorLocation:
        if name not in self._weight_map or name not in (locations := self._read_header(self._weight_map[name])):
            raise RefusedError(f"The artifact in {self.folder} has no tensor {name}. Build it again.")
        return locations[name]

    def _read(self, name: str, mapped: bool = False) -> StoredTensor:
        location = self._locate(name)
        dtype, count = _DTYPES[location.dtype], prod(location.shape)
        if mapped and count and location.offset % np.dtype(dtype).itemsize == 0:
            values: NDArray[Any] = np.asarray(np.memmap(location.path, dtype, "r", location.offset, count))
        else:
            values = np.fromfile(location.path, dtype, count, offset=location.offset)
        return StoredTensor(values.reshape(location.shape), location.dtype)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        """Maps each tensor's name to its shard file."""
        index = read_json(self.folder / "model.safetensors.index.json")
        return index["weight_map"] if index else dict.fromkeys(self._read_header(_SINGLE_SHARD), _SINGLE_SHARD)

    def _read_header(self, shard: str) -> dict[str, _TensorLocation]:
        if shard not in self._headers:
            with (self.folder / shard).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            path, data_start = self.folder / shard, 8 + length
            self._headers[shard] = {
                name: _TensorLocation(path, data_start + entry["data_offsets"][0], entry["dtype"], entry["shape"])
                for name, entry in header.items()
            }
        return self._headers[shard]


class DownloadingCheckpoint(ArtifactCheckpoint):
    """A checkpoint that is still downloading or being built. Reading a tensor blocks until its shard arrives."""

    def __init__(self, downloader: ShardDownloader, outline: ArtifactOutline) -> None:
        self.folder, self.config, self._headers = downloader.folder, json.loads(outline.config), {}
        self._downloader, self._weight_map = downloader, outline.shards
        self._shards_by_module: dict[str, set[str]] = {}

    def iter_ready(self, modules: Sequence[str]) -> Iterator[str]:
        for module in modules:
            tensors = (name for name in self._weight_map if name.startswith(f"{module}."))
            self._shards_by_module[module] = {self._weight_map[name] for name in tensors}
        return self._downloader.iter_ready(dict(self._shards_by_module))

    def release(self, module: str) -> None:
        for shard in self._shards_by_module.pop(module).difference(*self._shards_by_module.copy().values()):
            self._downloader.release(shard)

    def _read_header(self, shard: str) -> dict[str, _TensorLocation]:
        next(self._downloader.iter_ready({shard: [shard]}))
        return super()._read_header(shard)


def _unpack(packed: NDArray[np.int32], columns: int) -> NDArray[np.int8]:
    """Unpacks 8-bit or 4-bit values. Packing added 128 or 8 to each value, and filled the low bits first."""
    stored = packed.view(np.uint8)
    bits = 8 if stored.shape[1] >= columns else 4
    if bits == 4:
        pairs = stored.astype("<u2")
        stored = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    signed = np.subtract(stored, 1 << (bits - 1), out=stored if stored.flags.writeable else None)
    return signed.view(np.int8)[:, :columns]


@cache
def _float8_as_bfloat16() -> NDArray[np.uint16]:
    """Returns a lookup table from the bits of each float8 E4M3 number to the bits of the same number in bfloat16."""
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, (codes & 7) / 8
    values = np.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    values[127] = np.nan
    return (np.concatenate([values, -values]).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
