"""Manages a channel on a cluster: one HTTPRoute over its members' Services, and its members' replica counts."""

from http_support.headers import CHANNEL_HEADER, MEMBERS_HEADER, SUBMISSION_HEADER, TABLE_HEADER
from stack_state.site import Site
from submission.channel import ReplicaBounds
from submission.errors import SlipwayError
from submission.names import spellings_regex
from submission.stored import restore
from targets.channels import RouteMember, RoutingTable
from targets.kubernetes.client import ownership
from targets.kubernetes.client.api import KINDS, Api, make_manifest
from targets.kubernetes.client.connection import connect, connect_unless_gone
from targets.kubernetes.manifests import route
from targets.kubernetes.naming import COMPONENT, ENGINE, PART, PART_OF, Manifest, Owner, engine_object_name, selector
from targets.kubernetes.rollout import engines, route_probes
from targets.kubernetes.rollout.workloads import CONTROLLER_TIMEOUT_SECONDS, Workload, wait_for_endpoint
from targets.leases import engines as leases
from targets.reporter import Reporter

_COMPONENT, _TABLE_ANNOTATION = "channel", "slipway/table"


def http_route(owner: Owner, table: RoutingTable) -> Manifest:
    """Returns the channel's HTTPRoute with every default written out, so that it compares equal to the live one."""
    settings = table.route
    assert settings and settings.gateway

    def backend(name: str, weight: int) -> Manifest:
        service = Owner(name, owner.namespace, "").name
        # The header names the submission even on the gateway's own errors. Predictors also set it, since Traefik 3.7
        # can lose a backend's filter.
        filters = [_header_filter("Response", {SUBMISSION_HEADER: name})]
        return {"group": "", "kind": "Service", "name": service, "port": 80, "weight": weight, "filters": filters}

    def rule(match: Manifest, backends: list[Manifest]) -> Manifest:
        # A gateway cannot rewrite the model's name in a body, so a header tells the predictor the channel's name.
        headers = {CHANNEL_HEADER: table.channel, MEMBERS_HEADER: ",".join(sorted(table.members))}
        filters = [_header_filter("Request", headers), _header_filter("Response", {TABLE_HEADER: table.routing_hash})]
        return {
            "matches": [{"path": {"type": "PathPrefix", "value": "/"}, **match}],
            "filters": filters,
            "backendRefs": backends,
            "timeouts": {"request": f"{settings.timeout_seconds}s"},
        }

    def pinned_rule(name: str) -> Manifest:
        header = {"type": "RegularExpression", "name": SUBMISSION_HEADER, "value": spellings_regex(name)}
        return rule({"headers": [header]}, [backend(name, 1)])

    weighted = rule({}, [backend(name, share) for name, share in sorted(table.shares.items()) if share])
    pinned = [pinned_rule(name) for name in sorted(table.members)]
    parent = {"group": KINDS["HTTPRoute"][0].partition("/")[0], "kind": "Gateway", **route.parent_ref(settings)}
    spec = {"parentRefs": [parent], "hostnames": [_host(owner, table)], "rules": [weighted, *pinned]}
    annotations = settings.annotations | {_TABLE_ANNOTATION: table.model_dump_json()}
    metadata = owner.metadata(owner.name, _COMPONENT, "", annotations)
    return make_manifest("HTTPRoute", metadata, spec)


def channel_url(owner: Owner, table: RoutingTable) -> str:
    assert table.route
    return f"{table.route.scheme}://{_host(owner, table)}{table.path}"


def routing_tables(api: Api) -> list[RoutingTable]:
    """Lists the channels' tables. A platform that predates channels may not list HTTPRoutes, and has none."""
    routes = api.find_if_permitted("HTTPRoute", selector({PART_OF: "slipway", COMPONENT: _COMPONENT}))
    return list(filter(None, map(_parse_table, routes)))


def replica_bounds(api: Api, owner: Owner) -> ReplicaBounds | None:
    """Returns the largest bounds that any of the submission's channels sets, or None if none does."""
    found = [
        each.replicas
        for each in routing_tables(api)
        if each.replicas and each.has_member(owner.submission_id, owner.owner_id)
    ]
    if not found:
        return None
    return ReplicaBounds(min=max(each.min for each in found), max=max(each.effective_max for each in found))


class GatewayRouter:
    def __init__(self, site: Site) -> None:
        self._site, self._owner = site, Owner.from_site(site)

    def read(self) -> RoutingTable | None:
        return _parse_table(self._live_route(connect(self._site)))

    def matches(self, table: RoutingTable) -> bool:
        live = self._live_route(connect(self._site))
        return bool(live and _parse_table(live) == table and live["spec"] == http_route(self._owner, table)["spec"])

    def write(self, table: RoutingTable, reporter: Reporter) -> str:
        api, manifest = connect(self._site), http_route(self._owner, table)
        ownership.reserve(api, self._owner)
        if live := self._live_route(api):
            before = _parse_table(live)
            dropped = dict.fromkeys(before.route.annotations if before and before.route else ())
            annotations = dropped | manifest["metadata"]["annotations"]
            changes = {"metadata": {"annotations": annotations}, "spec": manifest["spec"]}
            api.patch("HTTPRoute", self._owner.name, changes)
        else:
            api.create(manifest)
        assert table.route
        timeout = min(CONTROLLER_TIMEOUT_SECONDS, table.route.probe_seconds)
        route_probes.wait_until_accepted(api, self._owner.name, timeout, reporter)
        return channel_url(self._owner, table)

    def remove(self) -> None:
        if (api := connect_unless_gone(self._site)) and (live := self._live_route(api)):
            ownership.remove_object(api, live)

    def resize(self, members: dict[str, RouteMember], reporter: Reporter | None) -> None:
        """Applies each member's replica bounds. With a `reporter`, it also waits for the added replicas."""
        if not (api := connect_unless_gone(self._site)):
            return
        scaled_up = []
        for name, member in members.items():
            owner = Owner(name, self._owner.namespace, member.backend)
            bounds = replica_bounds(api, owner) or member.own
            site = self._site.with_stack(name, owner.owner_id)
            for service in api.find("InferenceService", owner.selector()):
                scaled_up += _resize(api, site, service, bounds)
        if reporter is None:
            return
        for name in scaled_up:
            try:
                wait_for_endpoint(Workload(api, "InferenceService", name), CONTROLLER_TIMEOUT_SECONDS, reporter)
            except SlipwayError as error:
                raise SlipwayError(f"{name} does not get the replicas that the channel sets. {error}") from None

    def _live_route(self, api: Api) -> Manifest | None:
        found = api.get("HTTPRoute", self._owner.name)
        return found if found and self._owner.owns(found) else None


def _resize(api: Api, site: Site, service: Manifest, bounds: ReplicaBounds) -> list[str]:
    """Sets the replica bounds of a predictor and its engine. Returns the names of the InferenceServices that grow."""
    name, labels = service["metadata"]["name"], service["metadata"]["labels"]
    growing = [name] if bounds.min > service["spec"]["predictor"]["minReplicas"] else []
    engines.set_bounds(api, service, Owner.from_site(site).metadata(name, "predictor", labels[PART]), bounds)
    if engine := labels.get(ENGINE):
        leases.set_bounds(site, engine, bounds)
        engines.resize(api, site, engine)
    return [*([engine_object_name(engine)] if engine and growing else []), *growing]


def _header_filter(side: str, headers: dict[str, str]) -> Manifest:
    pairs = [{"name": name, "value": value} for name, value in headers.items()]
    return {"type": f"{side}HeaderModifier", f"{side.lower()}HeaderModifier": {"set": pairs}}


def _host(owner: Owner, table: RoutingTable) -> str:
    assert table.route
    return route.host_name(table.route, owner.namespace, owner.name)


def _parse_table(found: Manifest | None) -> RoutingTable | None:
    text = found and found["metadata"].get("annotations", {}).get(_TABLE_ANNOTATION)
    return restore(RoutingTable, text) if text else None
