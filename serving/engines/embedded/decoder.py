"""The interface through which the embedded engine runs a model. `CacheT` is the decoder's type of KV cache."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, Self, TypeVar, runtime_checkable

from serving.artifacts.checkpoint import Floats
from serving.engines.lora import LoraWeights

CacheT = TypeVar("CacheT")

# One decode step: takes the indices of the running candidates and the newest token of each, and returns their logits.
DecodeStep = Callable[[list[int], list[int]], Floats]
WantedLogits = Literal["none", "last", "all"]


class Decoder(Protocol[CacheT]):
    description: str
    bytes_per_token: int
    # The number of prompt tokens to prefill at a time. Cancellation takes effect between chunks.
    prefill_chunk: int

    def new_cache(self, prefix: CacheT | None, reused: int, capacity: int) -> CacheT:
        """Returns a KV cache for `capacity` tokens that starts with the first `reused` tokens of `prefix`."""

    def prefill(self, cache: CacheT, start: int, ids: list[int], wanted: WantedLogits) -> Floats:
        """Adds `ids` to the cache at position `start`, and returns a row of logits for each of the `wanted` tokens."""

    def start_decoding(self, cache: CacheT, length: int, count: int, steps: int) -> DecodeStep:
        """Returns the step function of `count` candidates that continue `length` tokens, without changing `cache`."""

    def with_adapter(self, weights: LoraWeights) -> Self:
        """Returns a decoder that shares this one's weights, and adds a LoRA's product to each layer's output."""


@runtime_checkable
class LimitedPrefixReuse(Protocol):
    """A decoder that cannot reuse every prefix of a cached prompt."""

    def reusable_tokens(self, prefix: Any, shared: int, capacity: int) -> int:
        """Returns how many of the first `shared` tokens of `prefix` can be reused."""
