"""`slipway spares`: lists or ends the idle engines that wait for a new fine-tune."""

import time
from datetime import UTC, datetime
from typing import Annotated

import typer

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log
from submission.ages import format_duration


def spares(
    stop: Annotated[bool, typer.Option("--stop", help="End them all now.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the spare engines, which hold their GPUs until a model takes them or their lifetime ends."""
    from fleet.core import Fleet
    from fleet.engines import list_spares, stop_spares

    found = (stop_spares if stop else list_spares)(Fleet(platform))
    if as_json:
        echo_json(
            [
                {
                    "name": each.name,
                    **each.pool.model_dump(include={"shape", "hardware", "gpus"}),
                    "expires": datetime.fromtimestamp(each.expires, UTC).isoformat(timespec="seconds"),
                }
                for each in found
            ]
        )
    elif not found:
        log("There are no spare engines.")
    for each in () if as_json else found:
        end = "ended" if stop else f"ends in {format_duration(max(0, each.expires - time.time()))}"
        echo(f"{each.name}  {each.pool.shape}  {each.pool.hardware}  {end}")
