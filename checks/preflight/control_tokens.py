"""Markers such as <|im_start|>. A tokenizer without them spells them out, in pieces that its model never learnt."""

import re
from collections.abc import Iterable

from submission.facts import ModelFacts
from submission.spec import Formatter

_MARKER = re.compile(
    r"<[|｜][^|｜<>\s]{1,40}[|｜]>|</?s>|<(?:start|end)_of_turn>|<[be]os>|\[/?(?:INST|SYSTEM_PROMPT)\]|\[(?:CLS|SEP)\]"
)
_SPARE = re.compile(r"(reserved|placeholder|unused|extra|dummy)\D*\d")
_MOST_KEPT = 128


def known_control_tokens(vocabulary: Iterable[str], chat_template: str) -> tuple[str, ...] | None:
    """None where there are too many to keep in a stack's outputs."""
    tokens = {token for token in vocabulary if _MARKER.fullmatch(token) and not _SPARE.search(token)}
    # Llama 2 and the first Mistrals were trained on [INST] as plain text.
    tokens |= {marker for marker in _MARKER.findall(chat_template) if marker.startswith("[")}
    return tuple(sorted(tokens)) if len(tokens) <= _MOST_KEPT else None


def unknown_markers(formatter: Formatter, facts: ModelFacts) -> list[str]:
    if facts.control_tokens is None:
        return []
    templates = [value for value in formatter.model_dump().values() if isinstance(value, str)]
    used = dict.fromkeys(marker for template in templates for marker in _MARKER.findall(template))
    return [marker for marker in used if marker not in facts.control_tokens and not _SPARE.search(marker)]
