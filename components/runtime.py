"""Helpers for a running Pulumi program: its stack's last outputs, its owner id, logging and error reporting."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import pulumi
import yaml

from components import progress
from components.pulumi_errors import retry_torn_read
from stack_state.backends import current_backend, has_organizations, make_owner_id
from submission.errors import RefusedError, SlipwayError
from submission.platform import Platform
from submission.unexpected_errors import to_slipway_error


class _ProgramError(pulumi.RunError, SlipwayError):
    """Pulumi shows a `RunError` as its message alone."""


class _ProgramRefusedError(_ProgramError, RefusedError):
    pass


@contextmanager
def without_traceback() -> Iterator[None]:
    """Turns any exception into one that Pulumi prints as a plain message."""
    try:
        yield
    except pulumi.RunError:
        raise
    except Exception as cause:
        error = to_slipway_error(cause)
        progress.send_error(error, "preflight")
        shown = (_ProgramRefusedError if isinstance(error, RefusedError) else _ProgramError)(str(error))
        shown.code, shown.retryable = error.code, error.retryable
        raise shown from None


def log(kind: Literal["note", "warning"], text: str) -> None:
    (pulumi.log.warn if kind == "warning" else pulumi.log.info)(text)
    progress.send(progress.Message(kind=kind, text=text))


def read_stack_outputs(stack: str) -> dict[str, Any]:
    """Returns a stack's outputs, with secrets. Resource names depend on them, so a StackReference would not do."""
    name = f"{pulumi.get_organization()}/{pulumi.get_project()}/{stack}"
    reveal = pulumi.runtime.rpc.unwrap_rpc_secret
    result = reveal(
        retry_torn_read(lambda: pulumi.runtime.invoke("pulumi:pulumi:readStackOutputs", {"name": name}).value)
    )
    return {key: reveal(value) for key, value in ((result or {}).get("outputs") or {}).items()}


def read_stack_outputs_if_any(stack: str) -> dict[str, Any]:
    """Returns the outputs of another stack of this project, or nothing if there is no such stack."""
    try:
        return read_stack_outputs(stack)
    except Exception as error:  # the engine's error has no type
        if "unknown stack" not in str(error):
            raise
        return {}


def new_owner_id(platform: Platform, identifier: str) -> str:
    """Returns the owner id of a new submission or channel in this stack."""
    url, organization, stack = _backend_url(), pulumi.get_organization(), pulumi.get_stack()
    wanted = platform.organization
    if wanted and has_organizations(url) and wanted.lower() != organization.lower():
        raise RefusedError(
            f"The stack {stack} is in the organization {organization}, but the platform's is {wanted}. "
            f"Make it with `pulumi stack init {wanted}/{stack}`."
        )
    return make_owner_id(url, pulumi.get_project(), stack, identifier, organization)


def _backend_url() -> str:
    """Finds the backend in the way that the CLI does, since Pulumi does not tell a program."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name in ("Pulumi.yaml", "Pulumi.yml", "Pulumi.json"):
            with suppress(OSError):
                project = yaml.safe_load((folder / name).read_bytes())
                return current_backend((project.get("backend") or {}).get("url")) or ""
    return current_backend() or ""
