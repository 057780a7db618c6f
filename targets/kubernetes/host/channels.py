"""Gives access to the channels on a cluster."""

from stack_state.site import Site
from targets.channels import RoutingTable, TrafficRouter
from targets.kubernetes.client.connection import connect_unless_gone
from targets.kubernetes.naming import Owner
from targets.kubernetes.rollout import channel


def router(site: Site) -> TrafficRouter:
    return channel.GatewayRouter(site)


def url(site: Site, table: RoutingTable) -> str | None:
    return channel.channel_url(Owner.from_site(site), table)


def routing_tables(site: Site) -> list[RoutingTable]:
    api = connect_unless_gone(site)
    return channel.routing_tables(api) if api else []
