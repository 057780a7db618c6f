"""A provider as a Pulumi resource."""

import types
from collections.abc import Mapping
from typing import Any

import pulumi

from components.provider import Provider, Result
from components.stored import Stored
from targets.site import Site


class Dynamic(pulumi.dynamic.Resource):
    result: pulumi.Output[Result]


def once(ready: pulumi.Output[Any], value: Any) -> pulumi.Output[Any]:
    """`value`, but not before `ready`."""
    return pulumi.Output.all(ready, value).apply(lambda both: both[1])


def declare(
    provider: type[Provider], name: str, site: Site, inputs: Mapping[str, Any], opts: pulumi.ResourceOptions
) -> Dynamic:
    """A resource of type `pulumi-python:dynamic/slipway:<class name>`."""
    short_name = provider.kind.partition(":")[2]
    resource_type = types.new_class(short_name, (Dynamic,), {"module": "slipway", "name": short_name})
    properties = {**inputs, "site": site.model_dump_json(exclude_none=True), "result": None}
    resource: Dynamic = resource_type(Stored(provider.kind), name, properties, opts)
    return resource
