"""Turns any exception that transformers raises about an untrusted file into a `RefusedError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from submission.errors import DiskFullError, RefusedError
from submission.escaping import escaped

_MAX_CAUSE_LENGTH = 300


class UnknownModelTypeError(RefusedError):
    """transformers has no servable architecture of the name that config.json gives."""


@contextmanager
def refuse_on_error(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RefusedError, DiskFullError, MemoryError):
        raise
    except BaseException as error:
        # A panic in the Rust of `tokenizers` is no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise RefusedError(f"{problem} ({cause_of(error)}). {remedy}") from None


def cause_of(error: BaseException) -> str:
    text = " ".join(str(error).split())
    # The text of a KeyError is only the key.
    text = f"{type(error).__name__}: {text}" if isinstance(error, LookupError) or not text else text
    return escaped(text[:_MAX_CAUSE_LENGTH]).rstrip(".")
