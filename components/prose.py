"""Pulumi says what went wrong only in words. This is the one place that reads them."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from submission.disk import mentions_no_space
from submission.errors import BusyError, DiskFullError, SlipwayError

_Result = TypeVar("_Result")


class NoSuchStackError(SlipwayError):
    pass


class StackBusyError(BusyError):
    """Another update holds the stack, so this one has changed nothing."""


class EngineCrashedError(SlipwayError):
    pass


class TornStateError(SlipwayError):
    """An update was just writing the state: a folder backend rewrites attributes in place."""


class NoCredentialsError(SlipwayError):
    """There are none at all, as against ones that were turned down."""


class EmptyBackendError(SlipwayError):
    """Pulumi marks a backend on finding it empty, which read-only credentials cannot do."""


_KINDS: dict[str, type[SlipwayError]] = {
    r"no stack named.*found": NoSuchStackError,
    r"the stack is currently locked by|\[409\] Conflict: Another update is currently in progress": StackBusyError,
    r"(?m)^goroutine \d+|^github\.com/spf13/cobra": EngineCrashedError,
    # For S3 by each version of the AWS SDK, and for Pulumi's own service.
    r"NoCredentialProviders|no EC2 IMDS role found|PULUMI_ACCESS_TOKEN must be set": NoCredentialsError,
    r'write "\.pulumi/meta\.yaml"': EmptyBackendError,
    r"\bEOF\b": TornStateError,
}


class LockHolder(NamedTuple):
    host: str
    pid: int
    since: str


def classify(output: str, command: str) -> SlipwayError:
    """The error of `pulumi <command>`, from all that it printed."""
    own_words = output.rpartition("\n stderr: ")[2]  # its standard output can quote a submission
    kind = next((kind for words, kind in _KINDS.items() if re.search(words, own_words)), SlipwayError)
    cause = _cause(output, command)
    return DiskFullError(cause) if mentions_no_space(cause) else kind(cause)


def lock_holders(message: str) -> list[LockHolder]:
    found = re.findall(r"created by \S*@(\S+) \(pid (\d+)\) at (\S+)", message)
    return [LockHolder(host, int(pid), since) for host, pid, since in found]


def read_whole(read: Callable[[], _Result]) -> _Result:
    """Reads state, again if it was torn."""

    def is_torn(error: BaseException) -> bool:
        return any(isinstance(each, TornStateError) for each in (error, classify(str(error), "stack")))

    again = Retrying(retry=retry_if_exception(is_torn), stop=stop_after_attempt(8), wait=wait_fixed(0.1), reraise=True)
    return again(read)


def _cause(output: str, command: str) -> str:
    """Pulumi's errors, without the list of resources around them."""
    if "incorrect passphrase" in output:
        return "The stack was made with another passphrase. Set PULUMI_CONFIG_PASSPHRASE to that one."
    errors = re.findall(r"^ *(?:stderr: )?error: (.+(?:\n(?! *(?:error|stderr):).+)*)", output, re.MULTILINE)
    quoted = re.findall(r'"message": ("error: (?:[^"\\\n]|\\.)*")', output)
    errors += [json.loads(text).removeprefix("error: ") for text in quoted]
    useful = [text.strip() for text in dict.fromkeys(errors) if not re.fullmatch(r"\w+ failed\s*", text)]
    return (
        "\n".join(useful)[:4000]
        or f"`pulumi {command}` ended without finishing. Its last words:\n{output[-600:].strip()}"
    )
