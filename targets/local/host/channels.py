"""Gives access to the channels on this machine."""

from stack_state.site import Site
from targets.channels import ChannelState, RoutingTable, TrafficRouter
from targets.local.router import STATE_FILE, LocalRouter, read_state


def router(site: Site) -> TrafficRouter:
    return LocalRouter(site)


def validate(site: Site, table: RoutingTable) -> None:
    """Does nothing, since the router has the user's own access."""


def url(site: Site, table: RoutingTable) -> str | None:
    """Returns None, since the port is chosen when the router starts."""
    return None


def states(site: Site) -> list[ChannelState]:
    return list(filter(None, (read_state(path.parent) for path in site.local_home.stacks.glob(f"*/{STATE_FILE}"))))
