"""Gives access to the channels on this machine."""

from stack_state.site import Site
from targets.channels import RoutingTable, TrafficRouter
from targets.local import channel


def router(site: Site) -> TrafficRouter:
    return channel.LocalRouter(site)


def url(site: Site, table: RoutingTable) -> str | None:
    return None


def routing_tables(site: Site) -> list[RoutingTable]:
    return channel.routing_tables(site.local_home)
