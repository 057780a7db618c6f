"""Plans the artifact's files, and each tensor's place in them, before any weight is read.

The layout depends only on the checkpoint and the profile, so the same input gives the same bytes on any machine.
"""

from dataclasses import dataclass
from functools import cached_property

from quantize.adapters.changes import TensorChange
from quantize.artifact.schemes import Scheme, choose_schemes, quantization_config
from quantize.checkpoint import CONFIG, Checkpoint
from quantize.formats.safetensors_header import write_header
from quantize.formats.small_files import DROPPED_KEYS, dump_json
from quantize.formats.tensors import FLOATS, Shape, Tensor
from storage.manifest import ArtifactOutline
from submission.spec import Profile

INDEX = "model.safetensors.index.json"
PRODUCER = "slipway"

# A shard is the unit of parallel work and of resuming, so even a small model has many.
MIN_SHARD_BYTES = 2**24
_MAX_SHARD_BYTES = 2**30
_TARGET_SHARDS = 32


@dataclass(frozen=True)
class ShardItem:
    """A tensor of the checkpoint, with its quantization scheme and the adapter's change to it, if any."""

    name: str
    tensor: Tensor
    scheme: Scheme | None
    change: TensorChange | None = None

    @cached_property
    def stored(self) -> list[tuple[str, str, Shape]]:
        """The name, dtype and shape of each tensor that this one becomes in the artifact."""
        tensor = self.tensor
        return self.scheme.stored(self.name, tensor) if self.scheme else [(self.name, tensor.dtype, tensor.shape)]

    @cached_property
    def size(self) -> int:
        return sum(Tensor("", dtype, shape, 0).size for _, dtype, shape in self.stored)


@dataclass(frozen=True)
class Shard:
    name: str
    items: list[ShardItem]

    @cached_property
    def header(self) -> bytes:
        return write_header(entry for item in self.items for entry in item.stored)

    @property
    def size(self) -> int:
        return len(self.header) + sum(item.size for item in self.items)

    @property
    def source_bytes(self) -> int:
        return sum(item.tensor.size for item in self.items)


@dataclass(frozen=True)
class Layout:
    shards: list[Shard]
    files: dict[str, bytes]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) + sum(map(len, self.files.values()))

    @property
    def source_bytes(self) -> int:
        return sum(shard.source_bytes for shard in self.shards)

    @property
    def outline(self) -> ArtifactOutline:
        return ArtifactOutline(config=self.files[CONFIG].decode(), shards=_weight_map(self.shards), size=self.size)


def plan_layout(checkpoint: Checkpoint, profile: Profile) -> Layout:
    schemes = choose_schemes(checkpoint, profile)
    items = [
        ShardItem(name, tensor, schemes.get(name), checkpoint.changes.get(name))
        for name, tensor in checkpoint.tensors.items()
    ]
    # Keep the source's order, so that reads go forward. Sizes that are no multiple of 8 go last, to keep alignment.
    groups = _split_into_shards(sorted(items, key=lambda item: (item.size % 8 != 0, item.tensor.position, item.name)))
    shards = [Shard(f"model-{n:05}-of-{len(groups):05}.safetensors", group) for n, group in enumerate(groups, 1)]
    return Layout(shards, checkpoint.files | {CONFIG: _config_json(checkpoint, schemes), INDEX: _index_json(shards)})


def _split_into_shards(items: list[ShardItem]) -> list[list[ShardItem]]:
    limit = min(max(sum(item.size for item in items) // _TARGET_SHARDS, MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    groups: list[list[ShardItem]] = []
    room = 0
    for item in items:
        if item.size > room or not groups:
            groups.append([])
            room = limit
        groups[-1].append(item)
        room -= item.size
    return groups


def _config_json(checkpoint: Checkpoint, schemes: dict[str, Scheme]) -> bytes:
    dtype = FLOATS[checkpoint.dtype]
    document = checkpoint.config.document | {"dtype": dtype, "torch_dtype": dtype}
    document = {key: value for key, value in document.items() if key not in (*DROPPED_KEYS, "quantization_config")}
    if schemes or checkpoint.config.quantization:
        document["quantization_config"] = checkpoint.config.quantization or quantization_config(checkpoint, schemes)
    return dump_json(document)


def _weight_map(shards: list[Shard]) -> dict[str, str]:
    return dict(sorted((name, shard.name) for shard in shards for item in shard.items for name, _, _ in item.stored))


def _index_json(shards: list[Shard]) -> bytes:
    total = sum(item.size for shard in shards for item in shard.items)
    return dump_json({"metadata": {"total_size": total, "producer": PRODUCER}, "weight_map": _weight_map(shards)})
