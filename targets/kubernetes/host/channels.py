"""Gives access to the channels on a cluster."""

from stack_state.site import Site
from targets.channels import ChannelState, RoutingTable, TrafficRouter
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.doctor import prerequisites
from targets.kubernetes.manifests import router as manifests
from targets.kubernetes.naming import Owner
from targets.kubernetes.rollout.channel_state import find_states
from targets.kubernetes.rollout.router import ClusterRouter


def router(site: Site) -> TrafficRouter:
    return ClusterRouter(site)


def validate(site: Site, table: RoutingTable) -> None:
    if table.arena and table.pods:
        prerequisites.require_router_account(connect(site), site, table.pods.has_s3_keys)


def url(site: Site, table: RoutingTable) -> str | None:
    return manifests.url(Owner.from_site(site), table)


def states(site: Site) -> list[ChannelState]:
    api = connect_unless_gone(site)
    return find_states(api) if api else []
