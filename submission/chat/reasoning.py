"""Separates a model's reply from the reasoning that it writes first, such as `<think>…</think>`."""

from collections.abc import Collection
from dataclasses import dataclass, replace

# With fewer output tokens, even short reasoning seldom finishes.
MIN_REASONING_TOKENS = 512

_THINK_TAGS = ("<think>", "</think>")
_HARMONY = ("<|channel|>", "<|channel|>final<|message|>")  # gpt-oss's format
# The opening and closing tags of each model family.
_TAG_PAIRS = (
    _THINK_TAGS,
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
class ReasoningParser:
    # The tag pairs that occur in the model's template or tokenizer.
    tag_pairs: tuple[tuple[str, str], ...]
    # True if the prompt ends inside a reasoning block.
    is_open: bool = False

    @classmethod
    def from_template(cls, template: str, tokens: Collection[str]) -> "ReasoningParser":
        def has(pair: tuple[str, str]) -> bool:
            named = pair[0] if pair == _HARMONY else pair[1]
            return named in tokens or named in template or (pair == _THINK_TAGS and pair[0] in template)

        return cls(tuple(filter(has, _TAG_PAIRS)))

    @property
    def always_reasons(self) -> bool:
        return self.is_open or _HARMONY in self.tag_pairs

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(opening for opening, _ in self.tag_pairs or (_THINK_TAGS,))

    def for_prompt(self, prompt: str) -> "ReasoningParser":
        """Returns a parser for the text after `prompt`. Only the template can write an opening tag at its very end."""
        ending = prompt.rstrip().removesuffix("thought")  # as in "<|channel>thought"
        return replace(self, is_open=any(ending.endswith(start) for start, _ in self.tag_pairs))

    def for_continuation(self, message: str) -> "ReasoningParser":
        """Returns a parser for the continuation of `message`, in which the client may have left a block open."""
        return replace(self, is_open=any(message.rfind(start) > message.rfind(end) for start, end in self.tag_pairs))

    def reply_span(self, text: str) -> tuple[int, int]:
        """Returns the start and end of the reply in generated text. The span is empty while the model still reasons."""
        # A model with no known tags counts as reasoning only if its text starts with <think>.
        pairs = self.tag_pairs or ((_THINK_TAGS,) if text.lstrip().startswith(_THINK_TAGS[0]) else ())
        start = max((text.rfind(end) + len(end) for _, end in pairs if end in text), default=0)
        if self.is_open and not start:
            return len(text), len(text)
        if start:
            start = len(text) - len(text[start:].lstrip())
        reopenings = [index for opening, _ in pairs if (index := text.find(opening, start)) >= 0]
        return start, min(reopenings, default=len(text))
