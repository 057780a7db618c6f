"""Escaping of untrusted text for display. The quantizer imports this, so it uses only the standard library."""

import re

# Control characters that a terminal or a browser would act on, and lone surrogates, which cannot be encoded.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A joiner between two characters beyond ASCII is part of an emoji or of a word, as in Persian.
_NON_ASCII_OR_CONTROL = re.compile("(?!(?<=[^\x00-\x7f])[\u200c\u200d][^\x00-\x7f])[^ -~]")


def escaped(text: str, *, prose: bool = False) -> str:
    """Returns `text` on one line, with every unprintable character escaped, as in `\\x1b`.

    With `prose`, as for a reply or a log, newlines, tabs and special spaces are kept.
    """
    return (_CONTROL if prose else _NON_ASCII_OR_CONTROL).sub(lambda match: repr(match[0])[1:-1], text)
