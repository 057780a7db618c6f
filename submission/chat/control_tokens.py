"""Detection of control tokens: the added tokens that a template may write but a user's text may not."""

import re
from collections.abc import Iterable

# The markers of known chat formats. <s> is also HTML, so it counts as a control token only if it is marked special.
CHAT_MARKER = re.compile(
    r"<[|｜][^|｜<>\s]{1,40}[|｜]>|</?s>|<(?:start|end)_of_turn>|<[be]os>|\[/?(?:INST|SYSTEM_PROMPT)\]|\[(?:CLS|SEP)\]"
)
_MARKUP = re.compile(r"<\S+>|\[\S+\]")


def is_control_token(token: str, special: bool, templates: Iterable[str]) -> bool:
    """Returns whether an added token is chat markup, unlike <i>, say. Fine-tunes often do not mark it special."""
    if special or (CHAT_MARKER.fullmatch(token) and token not in ("<s>", "</s>")):
        return True
    return bool(_MARKUP.fullmatch(token)) and any(token in template for template in templates)
