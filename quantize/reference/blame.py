"""Turns whatever transformers raises about an outsider's file into a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager

from submission.errors import DiskFullError, RefusedError
from submission.text import visible

_LONGEST = 300


@contextmanager
def blamed(finding: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RefusedError, DiskFullError, MemoryError):
        raise
    except BaseException as error:
        # A panic in the Rust of `tokenizers` is no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise RefusedError(f"{finding} ({cause_of(error)}). {remedy}") from None


def cause_of(error: BaseException) -> str:
    text = " ".join(str(error).split())
    # The text of a KeyError is only the key.
    text = f"{type(error).__name__}: {text}" if isinstance(error, LookupError) or not text else text
    return visible(text[:_LONGEST]).rstrip(".")
