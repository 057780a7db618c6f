"""Turns the Pulumi CLI's output into typed errors. Pulumi reports failures only as text."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from submission.disk import mentions_no_space
from submission.errors import BusyError, DiskFullError, SlipwayError

_Result = TypeVar("_Result")


class LockHolder(NamedTuple):
    host: str
    pid: int
    since: str


class NoSuchStackError(SlipwayError):
    pass


class StackBusyError(BusyError):
    """Another update holds the stack, so this one has changed nothing."""

    # The processes that hold the locks, if the backend names them.
    holders: Sequence[LockHolder] = ()


class PulumiCrashedError(SlipwayError):
    pass


class TornStateError(SlipwayError):
    """The state was read while an update was writing it. The file:// backend rewrites `.attrs` files in place."""


class NoCredentialsError(SlipwayError):
    """No credentials were found. Credentials that are rejected raise another error."""


class EmptyBackendError(SlipwayError):
    """Pulumi writes meta.yaml to a backend that it finds empty, which fails with read-only credentials."""


_ERROR_PATTERNS: dict[str, type[SlipwayError]] = {
    r"no stack named.*found": NoSuchStackError,
    r"the stack is currently locked by|\[409\] Conflict: Another update is currently in progress": StackBusyError,
    r"(?m)^goroutine \d+|^github\.com/spf13/cobra": PulumiCrashedError,
    # These come from the two versions of the AWS SDK, and from Pulumi Cloud.
    r"NoCredentialProviders|no EC2 IMDS role found|PULUMI_ACCESS_TOKEN must be set": NoCredentialsError,
    r'write "\.pulumi/meta\.yaml"': EmptyBackendError,
    r"\bEOF\b": TornStateError,
}


def classify_error(output: str, command: str) -> SlipwayError:
    """Returns the error for a failed `pulumi <command>`, given all that it printed."""
    stderr = output.rpartition("\n stderr: ")[2]  # its standard output can quote a submission
    kind = next((kind for pattern, kind in _ERROR_PATTERNS.items() if re.search(pattern, stderr)), SlipwayError)
    cause = _extract_cause(output, command)
    error = DiskFullError(cause) if mentions_no_space(cause) else kind(cause)
    if isinstance(error, StackBusyError):
        locks = re.findall(r"created by \S*@(\S+) \(pid (\d+)\) at (\S+)", cause)
        error.holders = [LockHolder(host, int(pid), since) for host, pid, since in locks]
    return error


def retry_torn_read(read: Callable[[], _Result]) -> _Result:
    """Calls `read`, and tries again if it met a state that was being written."""

    def is_torn(error: BaseException) -> bool:
        return any(isinstance(each, TornStateError) for each in (error, classify_error(str(error), "stack")))

    retrying = Retrying(
        retry=retry_if_exception(is_torn), stop=stop_after_attempt(8), wait=wait_fixed(0.1), reraise=True
    )
    return retrying(read)


def _extract_cause(output: str, command: str) -> str:
    """Returns Pulumi's error messages, without the list of resources around them."""
    if "incorrect passphrase" in output:
        return "The stack was made with another passphrase. Set PULUMI_CONFIG_PASSPHRASE to that one."
    errors = re.findall(r"^ *(?:stderr: )?error: (.+(?:\n(?! *(?:error|stderr):).+)*)", output, re.MULTILINE)
    quoted = re.findall(r'"message": ("error: (?:[^"\\\n]|\\.)*")', output)
    errors += [json.loads(text).removeprefix("error: ") for text in quoted]
    useful = [text.strip() for text in dict.fromkeys(errors) if not re.fullmatch(r"\w+ failed\s*", text)]
    return (
        "\n".join(useful)[:4000]
        or f"`pulumi {command}` ended without finishing. Its output ended with:\n{output[-600:].strip()}"
    )
