"""Text that remembers which of its characters a user typed, and what the formatter needs of a tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class Text:
    string: str = ""
    # One byte for each character: 1 where a user typed it, 0 where a template did.
    origin: bytes = b""

    @classmethod
    def trusted(cls, string: str) -> "Text":
        """Text in which control tokens count."""
        return cls(string, bytes(len(string)))

    @classmethod
    def typed(cls, string: str) -> "Text":
        """Text that stays text, whatever it spells."""
        return cls(string, b"\1" * len(string))

    @classmethod
    def join(cls, parts: Iterable["Text"]) -> "Text":
        parts = list(parts)
        return cls("".join(part.string for part in parts), b"".join(part.origin for part in parts))

    def is_typed(self, start: int, end: int) -> bool:
        """Whether a user typed any of these characters."""
        return self.origin.find(1, start, end) >= 0

    def __add__(self, other: "Text") -> "Text":
        return Text(self.string + other.string, self.origin + other.origin)

    def __getitem__(self, span: slice) -> "Text":
        return Text(self.string[span], self.origin[span])

    def __len__(self) -> int:
        return len(self.string)


class Tokens(NamedTuple):
    ids: list[int]
    # The character at which each token starts: -1 for one that is added in front, the text's length for one behind.
    starts: list[int]


class Tokenizer(Protocol):
    def encode(self, text: Text) -> Tokens:
        """Exactly what the model would be given, with any tokens that the tokenizer adds."""
