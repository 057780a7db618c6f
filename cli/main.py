"""The entry point of `slipway`, which registers its subcommands."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated

import typer

from cli.commands import baseline, channels, chat, check, cluster, deploy, doctor, env, expire, status, stress, teardown
from cli.commands.compare.command import compare
from cli.commands.engines import engines
from cli.commands.export import export
from cli.commands.init.command import init
from cli.commands.leaderboard.command import leaderboard
from cli.commands.preview import changes, preview
from cli.commands.report.command import report
from cli.commands.schema import schema
from cli.commands.spares import spares
from cli.commands.usage import usage
from cli.output.console import echo
from cli.typer_support import SlipwayCommand, SlipwayGroup, handle_errors

COMMANDS_BY_PANEL: dict[str, list[Callable[..., None]]] = {
    "Prepare": [init, check.check, preview, changes, cluster.render, schema],
    "Deploy": [deploy.up, deploy.submit, deploy.deactivate, deploy.redeploy, teardown.destroy, teardown.prune],
    "Channels": [channels.promote, channels.rollback, leaderboard, export],
    "Inspect": [status.ls, status.status, status.logs, engines, spares, chat.chat, stress.stress, compare, report],
    "Operate": [doctor.doctor, env.env, usage, expire.expire, teardown.gc, baseline.baseline],
}

app = typer.Typer(cls=SlipwayGroup, no_args_is_help=True, pretty_exceptions_enable=False)
for panel, commands in COMMANDS_BY_PANEL.items():
    for command in commands:
        app.command(cls=SlipwayCommand, rich_help_panel=panel)(handle_errors(command))
platform_app = typer.Typer(cls=SlipwayGroup, no_args_is_help=True, help="Manage a cluster's shared resources.")
for command in (cluster.up, cluster.key, cluster.preview, cluster.destroy, cluster.render_platform):
    platform_app.command(command.__name__.removesuffix("_platform"), cls=SlipwayCommand)(handle_errors(command))
app.add_typer(platform_app, name="platform", rich_help_panel="Operate")


def _print_version(requested: bool) -> None:
    if requested:
        echo(f"slipway {version('llm-slipway')}")
        raise typer.Exit


@app.callback()
def _slipway(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Take a Hugging Face chat model to a tested endpoint. Exit codes: 0 done, 2 input refused, 1 anything else."""


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # the locale may be unable to encode a model's reply
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="slipway")
