"""`slipway engines`: lists the shared engines."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log

if TYPE_CHECKING:
    from fleet.engines import Engine


def engines(platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """List the engines that submissions share, with their submissions, memory and load."""
    from fleet.core import Fleet
    from fleet.engines import list_engines, list_spares

    fleet = Fleet(platform)
    found = list_engines(fleet)
    if as_json:
        echo_json(list(map(asdict, found)))
    elif not found:
        log("No engines are in use.")
    else:
        cap = fleet.platform.capacity.gpus
        total = [] if cap is None else [f"They count as {sum(each.gpus for each in found)} of {cap} in capacity.gpus."]
        echo("\n\n".join([*("\n  ".join(_lines(engine)) for engine in found), *total]))
    if not as_json and (idle := len(list_spares(fleet))):
        log(f"{idle} more {'is a spare' if idle == 1 else 'are spares'}: see `slipway spares`.")


def _lines(engine: "Engine") -> list[str]:
    from checks.preflight.memory import format_memory

    least, most = engine.min_replicas, engine.max_replicas
    wanted = f"{least} to {most}" if least < most else most
    resident = f"{format_memory(engine.resident_bytes)} resident; " if engine.resident_bytes else ""
    loras = f" ({engine.adapters} unmerged LoRA{'s' * (engine.adapters != 1)})" if engine.adapters else ""
    return [
        f"{engine.name}  {engine.model}",
        f"replicas:     {engine.ready_replicas} ready of {wanted}, each {engine.hardware}",
        f"memory:       {resident}about {format_memory(engine.estimated_bytes)} needed for each replica",
        f"load:         {engine.in_flight} calls in flight, {engine.queued} of them queued",
        f"submissions:  {', '.join(engine.submissions)}{loras}",
    ]
