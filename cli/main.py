"""The `slipway` command. Commands import what they need when they run, so `--help` loads neither torch nor Pulumi."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated

import typer

from cli import channels, chat, check, cluster, deploy, doctor, env, listing, schema, stress, teardown
from cli.baseline import baseline
from cli.compare.command import compare
from cli.expire import expire
from cli.help import Command, Group
from cli.init.command import init
from cli.options import explained, say
from cli.preview.command import changes, preview
from cli.report.command import report

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Prepare": [init, check.check, preview, changes, cluster.render, schema.schema],
    "Deploy": [deploy.up, deploy.submit, deploy.deactivate, deploy.redeploy, teardown.destroy, teardown.prune],
    "Channels": [channels.promote, channels.rollback],
    "Inspect": [listing.ls, listing.status, listing.logs, chat.chat, stress.stress, compare, report],
    "Operate": [doctor.doctor, env.env, expire, teardown.gc, baseline],
}

app = typer.Typer(cls=Group, no_args_is_help=True, pretty_exceptions_enable=False)
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(cls=Command, rich_help_panel=panel)(explained(command))
app.add_typer(cluster.platform_app, name="platform", rich_help_panel="Operate")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"slipway {version('llm-slipway')}")
        raise typer.Exit


@app.callback()
def _slipway(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Take a Hugging Face chat model to a tested endpoint. Exit codes: 0 done, 2 input refused, 1 anything else."""


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # a reply may hold what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="slipway")
