"""Which of a tokenizer's added tokens only a template may write."""

import re
from collections.abc import Iterable

# As chat formats spell theirs. No prose or HTML looks like these, but for <s>, which is special wherever it is added.
MARKER = re.compile(
    r"<[|｜][^|｜<>\s]{1,40}[|｜]>|</?s>|<(?:start|end)_of_turn>|<[be]os>|\[/?(?:INST|SYSTEM_PROMPT)\]|\[(?:CLS|SEP)\]"
)
_MARKUP = re.compile(r"<\S+>|\[\S+\]")


def is_control(token: str, special: bool, templates: Iterable[str]) -> bool:
    """Fine-tunes often add their chat markup without marking it special. Other added tokens, such as <i>, are words."""
    if special or (MARKER.fullmatch(token) and token not in ("<s>", "</s>")):
        return True
    return bool(_MARKUP.fullmatch(token)) and any(token in template for template in templates)
