"""Markers such as <|im_start|>. A tokenizer without them spells them out, in pieces that its model never learnt."""

import re
from collections.abc import Iterable

from submission.chat.controls import MARKER
from submission.facts import ModelFacts
from submission.spec import Formatter

_SPARE = re.compile(r"(reserved|placeholder|unused|extra|dummy)\D*\d")
_BY_ROLE = re.compile(r"""<\|(["']\s*[+~]|\{\{)""")
_MOST_KEPT = 128


def known_control_tokens(vocabulary: Iterable[str], chat_template: str) -> tuple[str, ...] | None:
    """None where there are too many to keep in a stack's outputs."""
    tokens = {token for token in vocabulary if MARKER.fullmatch(token) and not _SPARE.search(token)}
    # Llama 2 was trained on [INST], and Zephyr on <|user|>, as plain text.
    tokens |= set(MARKER.findall(chat_template))
    if _BY_ROLE.search(chat_template):
        tokens |= {"<|system|>", "<|user|>", "<|assistant|>"}
    return tuple(sorted(tokens)) if len(tokens) <= _MOST_KEPT else None


def unknown_markers(formatter: Formatter, facts: ModelFacts) -> list[str]:
    if facts.control_tokens is None:
        return []
    used = dict.fromkeys(marker for template in formatter.templates for marker in MARKER.findall(template))
    return [marker for marker in used if marker not in facts.control_tokens and not _SPARE.search(marker)]
