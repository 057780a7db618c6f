"""Reads and writes the state of channels on a cluster, each in a ConfigMap."""

from collections.abc import Callable

from submission.stored import restore
from targets.channels import ChannelState
from targets.kubernetes.client import ownership
from targets.kubernetes.client.api import Api, ApiError
from targets.kubernetes.manifests.router import STATE_COMPONENT, STATE_KEY, state_config_map, state_name
from targets.kubernetes.naming import COMPONENT, PART_OF, Manifest, Owner, selector

# An earlier release's channel is a weighted HTTPRoute, with its table in this annotation.
WEIGHTED_ROUTE_ANNOTATION = "slipway/table"


def find_states(api: Api) -> list[ChannelState]:
    labels = selector({PART_OF: "slipway", COMPONENT: STATE_COMPONENT})
    found = [*api.find("ConfigMap", labels), *api.find_if_permitted("HTTPRoute", labels)]
    return list(filter(None, map(_parse, found)))


def weighted_route_state(api: Api, owner: Owner) -> ChannelState | None:
    """Returns the table of the channel's weighted HTTPRoute, which is in force for as long as that exists."""
    return next(map(_parse, api.find_if_permitted("HTTPRoute", owner.selector(component=STATE_COMPONENT))), None)


def read_state(api: Api, owner: Owner) -> ChannelState | None:
    return weighted_route_state(api, owner) or _parse(_config_map(api, owner))


def update_state(api: Api, owner: Owner, change: Callable[[ChannelState | None], ChannelState]) -> ChannelState:
    while True:
        live = _config_map(api, owner)
        state = change(weighted_route_state(api, owner) or _parse(live))
        manifest = state_config_map(owner, state)
        try:
            if live:
                api.replace(live | {"data": manifest["data"]})
            else:
                ownership.reserve(api, owner)
                api.create(manifest)
            return state
        except ApiError as error:
            if error.status != 409 or _config_map(api, owner) == live:
                raise


def is_stored(api: Api, owner: Owner, state: ChannelState) -> bool:
    """Returns False if someone has edited the router's table."""
    live, declared = _config_map(api, owner) or {}, state_config_map(owner, state)["data"]
    return all(live.get("data", {}).get(key) == text for key, text in declared.items() if key != STATE_KEY)


def _config_map(api: Api, owner: Owner) -> Manifest | None:
    found = api.get("ConfigMap", state_name(owner))
    return found if found and owner.owns(found) else None


def _parse(found: Manifest | None) -> ChannelState | None:
    if found is None:
        return None
    text = found.get("data", {}).get(STATE_KEY) or found["metadata"].get("annotations", {}).get(
        WEIGHTED_ROUTE_ANNOTATION
    )
    return restore(ChannelState, text) if text else None
