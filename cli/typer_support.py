"""Adapts Typer: flags show no type in the help, and errors become a message, an exit code and, with --json, JSON."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec

import typer
from typer.core import TyperCommand, TyperGroup

from cli.output.console import echo_json, log
from submission.errors import RefusedError
from submission.unexpected_errors import to_slipway_error

_Parameters = ParamSpec("_Parameters")


def handle_errors(command: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Wraps a command so that an exception is reported without a traceback, and sets the exit code."""

    @functools.wraps(command)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (BrokenPipeError, typer.Exit, typer.Abort):
            raise
        except Exception as cause:
            error = to_slipway_error(cause)
            log(f"error: {error}")
            if kwargs.get("as_json"):
                with suppress(OSError):
                    echo_json(error.as_json())
            raise typer.Exit(error.exit_code) from None

    return run


class _HiddenFlagTypes:
    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class SlipwayCommand(_HiddenFlagTypes, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if wants_json:
                echo_json(RefusedError(error.format_message()).as_json())
            raise


class SlipwayGroup(_HiddenFlagTypes, TyperGroup):
    pass
