"""The base of the dynamic providers. A provider's fields are its resource's inputs."""

import time
import types
from collections.abc import Mapping
from typing import Any, ClassVar

import pulumi
from pydantic import BaseModel, ConfigDict, Json, PrivateAttr

from components import progress
from components.stored import Stored
from targets.site import Site

Result = dict[str, Any]
_PRINT_EVERY = 5.0


class Provider(BaseModel):
    """Pulumi turns integers into floats and drops `None`, so a document travels as text, in a `Json[…]` field."""

    model_config = ConfigDict(extra="ignore", defer_build=True, protected_namespaces=())

    # `<family>:<class name>`, by which `Stored` finds this class.
    kind: ClassVar[str]
    # The inputs whose change calls `apply` again. Nothing is ever replaced: a new thing has a new resource name.
    watched: ClassVar[tuple[str, ...]] = ()
    # Inputs that `apply` alone needs, and that stay out of the outputs.
    secrets: ClassVar[tuple[str, ...]] = ()

    site: Json[Site]
    _printed: float = PrivateAttr(0.0)

    @property
    def stage(self) -> str | None:
        """The name under which `apply` is timed, journaled and shown. None for a cheap one."""
        return None

    def apply(self) -> Result:
        """Creates or updates, whatever an interrupted call left. A stage's result gains `seconds`."""
        return {}

    def holds(self, result: Result) -> bool:
        """False makes `refresh` forget the resource without removing it. An owner always holds."""
        return True

    def remove(self, result: Result) -> None:
        """Must be repeatable, and raise while anything remains."""

    def say(self, text: str, fraction: float | None = None) -> None:
        """Shows progress. It raises once the user has interrupted, so slow work should call it or `pause` often."""
        progress.send(progress.Message(kind="progress", stage=self.stage or "", text=text, fraction=fraction))
        if fraction in (None, 1) or time.monotonic() - self._printed > _PRINT_EVERY:
            self._printed = time.monotonic()
            print(f"{self.stage}: {text}", flush=True)
        progress.stop_if_interrupted()

    def pause(self, seconds: float = 0.05) -> None:
        progress.stop_if_interrupted()
        time.sleep(seconds)


class Dynamic(pulumi.dynamic.Resource):
    result: pulumi.Output[Result]


def declare(
    provider: type[Provider], name: str, site: Site, inputs: Mapping[str, Any], opts: pulumi.ResourceOptions
) -> Dynamic:
    """A resource of type `pulumi-python:dynamic/slipway:<class name>`."""
    short_name = provider.kind.partition(":")[2]
    resource_type = types.new_class(short_name, (Dynamic,), {"module": "slipway", "name": short_name})
    properties = {**inputs, "site": site.model_dump_json(exclude_none=True), "result": None}
    resource: Dynamic = resource_type(Stored(provider.kind), name, properties, opts)
    return resource
