"""Text that tracks which of its characters came from a user, so that they are never tokenized as control tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class TaggedText:
    string: str = ""
    # One byte for each character: 1 where a user typed it, 0 where a template did.
    origin: bytes = b""

    @classmethod
    def trusted(cls, string: str) -> "TaggedText":
        """Returns text whose control tokens are encoded as such."""
        return cls(string, bytes(len(string)))

    @classmethod
    def untrusted(cls, string: str) -> "TaggedText":
        """Returns text that is encoded as plain characters, even if it spells a control token."""
        return cls(string, b"\1" * len(string))

    @classmethod
    def join(cls, parts: Iterable["TaggedText"]) -> "TaggedText":
        parts = list(parts)
        return cls("".join(part.string for part in parts), b"".join(part.origin for part in parts))

    def is_untrusted(self, start: int, end: int) -> bool:
        """Returns whether any of these characters came from a user."""
        return self.origin.find(1, start, end) >= 0

    def __add__(self, other: "TaggedText") -> "TaggedText":
        return TaggedText(self.string + other.string, self.origin + other.origin)

    def __getitem__(self, span: slice) -> "TaggedText":
        return TaggedText(self.string[span], self.origin[span])

    def __len__(self) -> int:
        return len(self.string)


class Tokens(NamedTuple):
    ids: list[int]
    # The character at which each token starts: -1 for one that is added in front, the text's length for one behind.
    starts: list[int]


class Encoder(Protocol):
    def encode(self, text: TaggedText) -> Tokens:
        """Returns exactly the tokens that the model would get, including any that the tokenizer adds."""
