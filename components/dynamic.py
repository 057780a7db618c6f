"""Declares a Pulumi resource for one of Slipway's dynamic providers."""

import types
from collections.abc import Mapping
from typing import Any

import pulumi

from components.providers.base import Provider, Result
from components.stored import Stored
from stack_state.site import Site


class DynamicResource(pulumi.dynamic.Resource):
    result: pulumi.Output[Result]


def wait_for(ready: pulumi.Output[Any], value: Any) -> pulumi.Output[Any]:
    """Returns `value` as an output that resolves only after `ready`."""
    return pulumi.Output.all(ready, value).apply(lambda both: both[1])


def declare(
    provider: type[Provider], name: str, site: Site, inputs: Mapping[str, Any], opts: pulumi.ResourceOptions
) -> DynamicResource:
    """Declares a resource of the type `pulumi-python:dynamic/slipway:<name in the provider's kind>`."""
    short_name = provider.kind.partition(":")[2]
    resource_type = types.new_class(short_name, (DynamicResource,), {"module": "slipway", "name": short_name})
    properties = {**inputs, "site": site.model_dump_json(exclude_none=True), "result": None}
    resource: DynamicResource = resource_type(Stored(provider.kind), name, properties, opts)
    return resource
