"""What a running Pulumi program knows of its own stack, and how it fails without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import pulumi
import yaml

from components import progress
from components.prose import read_whole
from submission.errors import RefusedError, SlipwayError
from submission.platform import Platform
from submission.unexpected_errors import as_error
from targets.backend import current_backend, has_organizations, mark


class _ProgramError(pulumi.RunError, SlipwayError):
    """Pulumi shows a `RunError` as its message alone."""


class _ProgramRefusedError(_ProgramError, RefusedError):
    pass


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except pulumi.RunError:
        raise
    except Exception as cause:
        error = as_error(cause)
        progress.send_error(error, "preflight")
        shown = (_ProgramRefusedError if isinstance(error, RefusedError) else _ProgramError)(str(error))
        shown.code, shown.retryable = error.code, error.retryable
        raise shown from None


def tell(kind: Literal["note", "warning"], text: str) -> None:
    (pulumi.log.warn if kind == "warning" else pulumi.log.info)(text)
    progress.send(progress.Message(kind=kind, text=text))


def last_outputs(stack: str) -> dict[str, Any]:
    """With secrets revealed. Resource names depend on them, so they cannot come through a StackReference."""
    name = f"{pulumi.get_organization()}/{pulumi.get_project()}/{stack}"
    reveal = pulumi.runtime.rpc.unwrap_rpc_secret
    result = reveal(read_whole(lambda: pulumi.runtime.invoke("pulumi:pulumi:readStackOutputs", {"name": name}).value))
    return {key: reveal(value) for key, value in ((result or {}).get("outputs") or {}).items()}


def outputs_if_any(stack: str) -> dict[str, Any]:
    """Of another stack of this project. Empty where there is none."""
    try:
        return last_outputs(stack)
    except Exception as error:  # the engine's error has no type
        if "unknown stack" not in str(error):
            raise
        return {}


def stack_mark(platform: Platform, identifier: str) -> str:
    """The ownership mark of a new submission or channel in this stack."""
    url, organization, stack = backend_url(), pulumi.get_organization(), pulumi.get_stack()
    wanted = platform.organization
    if wanted and has_organizations(url) and wanted.lower() != organization.lower():
        raise RefusedError(
            f"The stack {stack} is in the organization {organization}, but the platform's is {wanted}. "
            f"Make it with `pulumi stack init {wanted}/{stack}`."
        )
    return mark(url, pulumi.get_project(), stack, identifier, organization)


def backend_url() -> str:
    """Pulumi does not tell a program, so it is found as the CLI finds it."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name in ("Pulumi.yaml", "Pulumi.yml", "Pulumi.json"):
            with suppress(OSError):
                project = yaml.safe_load((folder / name).read_bytes())
                return current_backend((project.get("backend") or {}).get("url")) or ""
    return current_backend() or ""
