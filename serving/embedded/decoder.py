"""A model as the embedded engine drives it. `M` is its memory of a prompt: the keys and values of every layer."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from serving.checkpoint import Floats

M = TypeVar("M")

# Given the numbers of the candidates that go on and the newest token of each, returns their next logits.
Step = Callable[[list[int], list[int]], Floats]
Wanted = Literal["none", "last", "all"]


class Decoder(Protocol[M]):
    description: str
    bytes_per_token: int
    # Tokens of a prompt to read at a time. Cancellation is noticed between such chunks.
    chunk: int

    def remember(self, earlier: M | None, kept: int, capacity: int) -> M:
        """A new memory for `capacity` tokens, which starts with the first `kept` tokens of `earlier`."""

    def read(self, memory: M, start: int, ids: list[int], wanted: Wanted) -> Floats:
        """Adds `ids` at position `start`, and returns a row of logits for each token that is `wanted`."""

    def branch(self, memory: M, length: int, count: int, steps: int) -> Step:
        """`count` candidates that all continue the `length` tokens in `memory`, which stays as it is."""


@runtime_checkable
class Forgetful(Protocol):
    """A decoder that cannot go on from every start of a prompt that it remembers."""

    def reusable(self, earlier: Any, shared: int, capacity: int) -> int:
        """How many of the `shared` first tokens of `earlier` can be kept."""
