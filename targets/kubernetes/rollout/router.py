"""Runs a channel's router on a cluster, as a Deployment that follows a mounted ConfigMap."""

import base64
import secrets
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from stack_state.site import Site
from submission.errors import SlipwayError
from submission.routing import ArenaSecret
from targets import http_client
from targets.channels import ChannelState, Members
from targets.kubernetes.client import conditions, declared, ownership
from targets.kubernetes.client.api import Api
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.client.port_forward import forward_to_pod
from targets.kubernetes.manifests import accounts, pods, route, router
from targets.kubernetes.naming import Manifest, Owner
from targets.kubernetes.rollout import channel_replicas, channel_state, route_probes
from targets.kubernetes.rollout.workloads import CONTROLLER_TIMEOUT_SECONDS, Workload, wait_for_deployment
from targets.reporter import Reporter

_PUBLICATION_KINDS = ("Ingress", "HTTPRoute", "DomainMapping")
# A gateway may accept a route this long before it serves it.
_GATEWAY_DELAY_SECONDS = 5


class ClusterRouter:
    def __init__(self, site: Site) -> None:
        self._site, self._owner = site, Owner.from_site(site)

    @cached_property
    def _api(self) -> Api:
        return connect(self._site)

    def read(self) -> ChannelState | None:
        return channel_state.read_state(self._api, self._owner)

    def update(self, change: Callable[[ChannelState | None], ChannelState]) -> ChannelState:
        return channel_state.update_state(self._api, self._owner, change)

    def start(self, state: ChannelState, reporter: Reporter) -> str:
        api, owner = self._api, self._owner
        url = router.url(owner, state)
        if state.pods is None:  # a move to the router has failed, and the weighted HTTPRoute stays
            self._remove_workload()
            return url
        if not accounts.covers(api, "Deployment"):
            raise SlipwayError(
                "An earlier Slipway made this platform, and its roles do not allow a channel's router. "
                "Have an administrator run `slipway platform up`."
            )
        if state.arena:
            self._ensure_arena_secret()
        for manifest in router.workload(owner, state):
            declared.apply(api, manifest)
        wait_for_deployment(Workload(api, "Deployment", owner.name), state.pods.cluster.deadlines.start, reporter)
        self._publish(state, url, reporter)
        return url

    def is_started(self, state: ChannelState) -> bool:
        if state.pods is None or not channel_state.is_stored(self._api, self._owner, state):
            return False
        if state.arena and not self._api.get("Secret", router.secret_name(self._owner)):
            return False
        published = router.publication(self._owner, state)
        manifests = [*router.workload(self._owner, state), *filter(None, [published])]
        found = (self._api.get(each["kind"], each["metadata"]["name"]) for each in manifests)
        return all(map(declared.is_as_declared, found, manifests)) and not self._other_publications(published)

    def notify(self, state: ChannelState) -> None:
        """Changes an annotation of each pod. Otherwise the kubelet may take a minute to update the file."""
        for pod in filter(conditions.is_active, self._pods()):
            value = f"{state.routing_hash} {uuid.uuid4().hex[:8]}"
            self._api.annotate("Pod", pod["metadata"]["name"], {"slipway/table": value})

    @contextmanager
    def replicas(self) -> Iterator[dict[str, str]]:
        with ExitStack() as forwards:
            names = [pod["metadata"]["name"] for pod in self._pods() if conditions.is_ready(pod)]
            yield {name: forwards.enter_context(forward_to_pod(self._api, name, pods.PORT)) for name in names}

    def remove(self) -> None:
        if api := connect_unless_gone(self._site):
            for component in ("route", router.POD_COMPONENT, router.STATE_COMPONENT):
                ownership.remove_labelled(
                    api, self._owner.selector(component=component), ("Pod", *ownership.OWNED_KINDS)
                )

    def resize(self, members: Members, reporter: Reporter | None) -> None:
        if api := connect_unless_gone(self._site):
            channel_replicas.resize(api, self._site, members, reporter)

    def _ensure_arena_secret(self) -> None:
        if not self._api.get("Secret", router.secret_name(self._owner)):
            text = ArenaSecret(key=secrets.token_hex(32)).model_dump_json()
            self._api.create(router.arena_secret(self._owner, base64.b64encode(text.encode()).decode()))

    def _pods(self) -> list[Manifest]:
        return self._api.find("Pod", self._owner.selector(component=router.POD_COMPONENT))

    def _remove_workload(self) -> None:
        ownership.remove_labelled(
            self._api, self._owner.selector(), ("Pod", "Deployment", "PodDisruptionBudget", "Service")
        )
        ownership.remove_labelled(self._api, self._owner.selector(component=router.STATE_COMPONENT), ("ConfigMap",))

    def _publish(self, state: ChannelState, url: str, reporter: Reporter) -> None:
        api, manifest = self._api, router.publication(self._owner, state)
        dropped: tuple[str, ...] = ()
        assert state.route
        if weighted := channel_state.weighted_route_state(api, self._owner):
            self._require_members_in_reach(state, reporter)
            dropped = (channel_state.WEIGHTED_ROUTE_ANNOTATION, *(weighted.route.annotations if weighted.route else ()))
        if manifest and manifest["kind"] == "HTTPRoute":
            timeout = min(CONTROLLER_TIMEOUT_SECONDS, state.route.probe_seconds)
            if route_probes.ingress_to_keep(api, self._owner, manifest, url):
                declared.apply(api, route.with_probe_rule(manifest))
                route_probes.wait_until_accepted(api, self._owner.name, timeout, reporter)
                deadline = time.monotonic() + _GATEWAY_DELAY_SECONDS
                while not route_probes.is_served_by_gateway(url):
                    if time.monotonic() > deadline:
                        reporter.report("its Ingress stays until the host leads to the gateway")
                        return
                    reporter.pause(0.5)
            declared.apply(api, manifest, dropped)
            route_probes.wait_until_accepted(api, self._owner.name, timeout, reporter)
        elif manifest:
            declared.apply(api, manifest)
        for other in self._other_publications(manifest):
            ownership.remove_object(api, other)

    def _other_publications(self, manifest: Manifest | None) -> list[Manifest]:
        kinds = [kind for kind in _PUBLICATION_KINDS if not manifest or kind != manifest["kind"]]
        return [each for kind in kinds for each in self._api.find_if_permitted(kind, self._owner.selector())]

    def _require_members_in_reach(self, state: ChannelState, reporter: Reporter) -> None:
        """Raises unless a request passes through each replica. A weighted HTTPRoute, once replaced, cannot return."""
        deadline = time.monotonic() + CONTROLLER_TIMEOUT_SECONDS
        with self.replicas() as origins:
            for origin in origins.values():
                while not http_client.answers(origin + state.path.removesuffix(":predict")):
                    if time.monotonic() > deadline:
                        raise SlipwayError(f"The router of {state.channel} reaches none of its members.")
                    reporter.pause(0.5)
