"""What all commands share: options, and how results and errors are written."""

import functools
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec

import typer

from submission.disk import is_out_of_space
from submission.escaping import escaped
from submission.unexpected_errors import to_slipway_error

if TYPE_CHECKING:
    from components.progress import Message

PlatformOption = Annotated[
    Path | None,
    typer.Option(
        "--platform", envvar="SLIPWAY_PLATFORM", metavar="FILE", help="The operator's settings. Default: this machine."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="A submission id, as `slipway ls` shows it.")]

_Parameters = ParamSpec("_Parameters")


def plain(text: str) -> str:
    """Outsiders' text with its control characters spelt out, so that it cannot drive a terminal."""
    return escaped(text, prose=True)


def say(text: str = "") -> None:
    """A result, on standard output."""
    print(plain(text), flush=True)


def tell(text: str) -> None:
    """Progress, a note or an error, on standard error."""
    try:
        sys.stderr.write(plain(text) + "\n")
        sys.stderr.flush()
    except OSError as error:
        if not is_out_of_space(error):  # a log on a full disk must not end an update before its clean-up
            raise


def tell_message(message: "Message") -> None:
    """A listener for notes and warnings."""
    tell(f"{message.kind}: {message.text}")


def say_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def explained(command: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Makes an error a message and an exit code; with `as_json`, also the command's JSON document."""

    @functools.wraps(command)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (BrokenPipeError, typer.Exit, typer.Abort):
            raise
        except Exception as cause:
            error = to_slipway_error(cause)
            tell(f"error: {error}")
            if kwargs.get("as_json"):
                with suppress(OSError):
                    say_json(error.as_json())
            raise typer.Exit(error.exit_code) from None

    return run
