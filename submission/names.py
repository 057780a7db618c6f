"""Submission ids, and the S3 and Kubernetes names that follow from them."""

import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from submission.sources import is_folder

PLATFORM_STACK = "platform"
MAX_NAMESPACE = 32  # in characters, like the other limits here

_MAX_DERIVED_ID_LENGTH = 32
_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_VERSIONED = re.compile(r".*_v([1-9][0-9]*)")
_BRACKETS_OR_SEPARATORS = re.compile(r"\[(?P<members>[^\[\]]+)\]|[-_]+")
# KServe joins name, "-predictor-" and namespace into one DNS label, and appends 16 characters to the name for Knative.
_MAX_NAME_AND_NAMESPACE = 52
MAX_NAME = 47


def validate_id(text: str) -> str:
    if not _ID.fullmatch(text) or not text[-1].isalnum():
        raise ValueError("must be at most 63 lower-case letters, digits, - and _, with a letter or digit at each end")
    if text == PLATFORM_STACK:
        raise ValueError("is the name of the platform's own stack")
    return text


def submission_id(source: str, version: int = 1) -> str:
    """Derives an id: `owner/Name` and 3 give `owner-name_v3`. A long one is cut to 32 characters, with a hash."""
    repo = PurePosixPath(source).name if is_folder(source) else source
    slug = re.sub(r"[^a-z0-9]", "-", repo.lower()).lstrip("-") or "model"
    suffix = f"_v{version}"
    if len(slug) + len(suffix) > _MAX_DERIVED_ID_LENGTH:
        digits = str(int(_sha256(repo), 16) % 100_000)[:4]
        suffix = f"_{digits}{suffix}"
    return slug[: _MAX_DERIVED_ID_LENGTH - len(suffix)] + suffix


def version_from_id(identifier: str) -> int:
    """Returns the N of `…_vN`, or 0 for an id without one."""
    match = _VERSIONED.fullmatch(identifier)
    return int(match[1]) if match else 0


def dashed_id(identifier: str) -> str:
    """Returns the id with `-` for `_`, as in S3 prefixes and model names. The first of `a_v1`, `a-v1` claims it."""
    return re.sub(r"[-_]+", "-", identifier)


def canonical_id(text: str) -> str:
    """Returns the one spelling in which ids are compared: `a_v1`, `a-v1` and `A_V1` all give `a-v1`."""
    return dashed_id(text.lower())


def find_spelling(text: str, ids: Iterable[str]) -> str:
    """Returns the spelling of `text` among `ids`, preferring an exact match. Without any, `text` in lower case."""
    own = text.lower()
    found = [each for each in ids if canonical_id(each) == canonical_id(text)]
    return own if own in found or not found else found[0]


def matches_pattern(identifier: str, pattern: str) -> bool:
    """Returns whether a shell-style pattern, or a plain id, matches the id in either spelling and any case."""

    def respell(match: re.Match[str]) -> str:
        members = match["members"]
        if members is None:
            return "-"
        # Inside brackets a dash marks a range, so it stays. Only at the end does it stand for itself.
        return f"[{members}-]" if "_" in members and not members.endswith("-") else match[0]

    pattern = pattern.lower()
    respelled = _BRACKETS_OR_SEPARATORS.sub(respell, pattern)
    return fnmatchcase(identifier.lower(), pattern) or fnmatchcase(canonical_id(identifier), respelled)


def kubernetes_name(identifier: str, namespace: str, suffix: str = "", max_length: int = MAX_NAME) -> str:
    """Returns a name, ending in `-suffix`, that is short enough for KServe in `namespace`."""
    tail = f"-{suffix}" if suffix else ""
    available = min(max_length, _MAX_NAME_AND_NAMESPACE - len(namespace)) - len(tail)
    name = dashed_id(identifier)
    if name[0].isalpha() and len(name) <= available:
        return name + tail
    hashed = f"-{_sha256(identifier)[:7]}"
    lettered = name if name[0].isalpha() else f"m{name}"
    return lettered[: available - len(hashed)].rstrip("-") + hashed + tail


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
