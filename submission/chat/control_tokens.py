"""Detection of control tokens: the added tokens that a template may write but a user's text may not."""

import re
from collections.abc import Iterable

# The markers of known chat formats. Only <s> also occurs in prose or HTML, and models mark that one special.
CHAT_MARKER = re.compile(
    r"<[|｜][^|｜<>\s]{1,40}[|｜]>|</?s>|<(?:start|end)_of_turn>|<[be]os>|\[/?(?:INST|SYSTEM_PROMPT)\]|\[(?:CLS|SEP)\]"
)
_MARKUP = re.compile(r"<\S+>|\[\S+\]")


def is_control_token(token: str, special: bool, templates: Iterable[str]) -> bool:
    """Returns whether an added token is chat markup, which fine-tunes often do not mark special. <i> is not."""
    if special or (CHAT_MARKER.fullmatch(token) and token not in ("<s>", "</s>")):
        return True
    return bool(_MARKUP.fullmatch(token)) and any(token in template for template in templates)
