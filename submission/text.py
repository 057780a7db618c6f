"""Outsiders' text, made safe to show. The quantizer imports this, so it keeps to the standard library."""

import re

# What a terminal or a browser would obey, and lone surrogates, which cannot be written at all.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A joiner between two characters beyond ASCII is part of an emoji or of a word, as in Persian.
_MAYBE_UNSEEN = re.compile("(?!(?<=[^\x00-\x7f])[\u200c\u200d][^\x00-\x7f])[^ -~]")


def visible(text: str, *, prose: bool = False) -> str:
    """`text` on one line, with every character that cannot be seen spelt out, as in `\\x1b`.

    `prose`, such as a reply or a log, is read rather than compared, so it keeps its newlines, tabs and special spaces.
    """
    return (_OBEYED if prose else _MAYBE_UNSEEN).sub(lambda match: repr(match[0])[1:-1], text)
