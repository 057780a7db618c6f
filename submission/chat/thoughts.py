"""Reasoning, which some models write before their reply and which is never served as it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

# With fewer output tokens, even a short thought seldom ends.
ROOM_FOR_REASONING = 512

_USUAL = ("<think>", "</think>")
_HARMONY = ("<|channel|>", "<|channel|>final<|message|>")
# What opens and closes a thought, in the families that have their own.
_PAIRS = (
    _USUAL,
    _HARMONY,
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|think|>", "<|content|>"),
    ("◁think▷", "◁/think▷"),
)


@dataclass(frozen=True)
class Thoughts:
    # Those that the model's template or tokenizer has.
    pairs: tuple[tuple[str, str], ...]
    # The prompt ends inside a thought.
    is_open: bool = False

    @classmethod
    def of(cls, template: str, tokens: Collection[str]) -> "Thoughts":
        def has(pair: tuple[str, str]) -> bool:
            named = pair[0] if pair == _HARMONY else pair[1]
            return named in tokens or named in template or (pair == _USUAL and pair[0] in template)

        return cls(tuple(filter(has, _PAIRS)))

    @property
    def always(self) -> bool:
        return self.is_open or _HARMONY in self.pairs

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(opening for opening, _ in self.pairs or (_USUAL,))

    def after(self, prompt: str) -> "Thoughts":
        """A template ends each message, so an opening at the very end of a prompt is never one that a user typed."""
        ending = prompt.rstrip().removesuffix("thought")
        return replace(self, is_open=any(ending.endswith(start) for start, _ in self.pairs))

    def within(self, message: str) -> "Thoughts":
        """Use this where the model continues `message`, in which the client may have left a thought open."""
        return replace(self, is_open=any(message.rfind(start) > message.rfind(end) for start, end in self.pairs))

    def reply_in(self, text: str) -> tuple[int, int]:
        """Where the reply starts and ends in what was generated. Inside a thought it has not begun."""
        # Where nothing says that the model reasons, only a reply that opens with the usual tag is taken to.
        pairs = self.pairs or ((_USUAL,) if text.lstrip().startswith(_USUAL[0]) else ())
        start = max((text.rfind(end) + len(end) for _, end in pairs if end in text), default=0)
        if self.is_open and not start:
            return len(text), len(text)
        if start:
            start = len(text) - len(text[start:].lstrip())
        return start, min(
            (place for opening, _ in pairs if (place := text.find(opening, start)) >= 0), default=len(text)
        )
