"""Places engines on this machine's GPUs, and gives each the memory that it needs."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from stack_state.home import Home
from submission.errors import CapacityError
from submission.gpus import Gpu, GpuNeed, nvidia_gpus
from submission.settings.engines import ENGINE_READY_PATH, EngineConfig
from targets.local.engine_server import EngineServer, engine_folders

_PLACEMENT_FILE = "gpus.json"
# This much stays free on a GPU, since an engine's size is an estimate.
_MARGIN_BYTES = 2**29


class Placement(BaseModel):
    indices: list[int]
    # An engine's bytes on each of these GPUs, the part that is its KV cache, and their share of the smallest GPU.
    size: int
    cache_size: int
    share: float

    @property
    def variables(self) -> dict[str, str]:
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, self.indices))}

    def apply_to(self, config: EngineConfig) -> EngineConfig:
        vllm = config.serving.vllm.model_copy(update={"gpu_memory_share": self.share})
        serving = config.serving.model_copy(update={"vllm": vllm})
        return config.model_copy(update={"serving": serving, "kv_cache_bytes": self.cache_size})

    def reserve_for(self, server: EngineServer) -> None:
        """The reservation holds for as long as the server runs."""
        server.files.put(_PLACEMENT_FILE, self.model_dump_json().encode())


@dataclass(frozen=True)
class _Room:
    gpu: Gpu
    size: int


def place(home: Home, config: EngineConfig, need: GpuNeed, leaving: Collection[Path] = ()) -> Placement:
    """Chooses the GPUs with the most room, or raises. The servers in the folders `leaving` count as gone."""
    share = config.serving.vllm.gpu_memory_share if config.serving.starts_vllm else 1
    rooms = sorted(_rooms(home, share, leaving), key=lambda room: -room.size)
    chosen, least = rooms[: need.count], need.fixed + need.least_cache
    if len(chosen) < need.count or chosen[-1].size < least:
        where = "a GPU" if need.count == 1 else f"each of {need.count} GPUs"
        found = ", ".join(f"{_gib(max(0, room.size))} on GPU {room.gpu.index} ({room.gpu.name})" for room in rooms)
        raise CapacityError(
            f"Its engine needs {_gib(least)} on {where}, and this machine has room for {found or 'nothing'}. "
            "An update needs room beside the version that is serving. `slipway engines` lists the engines, and "
            "`nvidia-smi` other programs. Deactivate or destroy all the submissions of one first."
        )
    cache = min(need.wanted_cache, chosen[-1].size - need.fixed)
    size, smallest = need.fixed + cache, min(room.gpu.total_bytes for room in chosen)
    return Placement(
        indices=sorted(room.gpu.index for room in chosen), size=size, cache_size=cache, share=size / smallest
    )


def _rooms(home: Home, share: float, leaving: Collection[Path]) -> list[_Room]:
    # A server that is still loading has not yet taken its memory, and one that leaves will give it back.
    reserved, promised = Counter[int](), Counter[int]()
    for server in map(EngineServer, engine_folders(home) | set(home.pool.glob("*"))):
        if (data := server.files.get(_PLACEMENT_FILE)) and server.origin:
            placement, stays = Placement.model_validate_json(data), server.folder not in leaving
            is_loaded = server.status(ENGINE_READY_PATH) == 200
            for index in placement.indices:
                reserved[index] += placement.size * stays
                promised[index] += placement.size * (stays - is_loaded)
    return [
        _Room(
            gpu,
            min(
                int(share * gpu.total_bytes) - reserved[gpu.index], gpu.free_bytes - promised[gpu.index] - _MARGIN_BYTES
            ),
        )
        for gpu in nvidia_gpus()
    ]


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
