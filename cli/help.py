"""Typer's commands, but a flag shows no type in the help, and a usage error is also a JSON document with --json."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from cli.options import say_json
from submission.errors import RefusedError


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        wants_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if wants_json:
                say_json(RefusedError(error.format_message()).as_json())
            raise


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))
