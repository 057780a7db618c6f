"""Control tokens such as <|im_start|>. A tokenizer that lacks one splits it into pieces that the model never learnt."""

import re
from collections.abc import Iterable

from submission.chat.control_tokens import CHAT_MARKER
from submission.facts import ModelFacts
from submission.spec import Formatter

_RESERVED_TOKEN = re.compile(r"(reserved|placeholder|unused|extra|dummy)\D*\d")
_TOKEN_BUILT_FROM_ROLE = re.compile(r"""<\|(["']\s*[+~]|\{\{)""")
_MAX_STORED_TOKENS = 128


def known_control_tokens(vocabulary: Iterable[str], chat_template: str) -> tuple[str, ...] | None:
    """Returns the model's control tokens, or None if there are too many to store in a stack's outputs."""
    tokens = {token for token in vocabulary if CHAT_MARKER.fullmatch(token) and not _RESERVED_TOKEN.search(token)}
    # Llama 2 was trained on [INST], and Zephyr on <|user|>, as plain text.
    tokens |= set(CHAT_MARKER.findall(chat_template))
    if _TOKEN_BUILT_FROM_ROLE.search(chat_template):
        tokens |= {"<|system|>", "<|user|>", "<|assistant|>"}
    return tuple(sorted(tokens)) if len(tokens) <= _MAX_STORED_TOKENS else None


def unknown_control_tokens(formatter: Formatter, facts: ModelFacts) -> list[str]:
    """Returns the control tokens that the formatter's templates use and the model does not know."""
    if facts.control_tokens is None:
        return []
    used = dict.fromkeys(token for template in formatter.templates for token in CHAT_MARKER.findall(template))
    return [token for token in used if token not in facts.control_tokens and not _RESERVED_TOKEN.search(token)]
