"""A channel on a cluster: one HTTPRoute over its members' stable Services, and the replicas that it sets."""

from http_support.headers import CHANNEL_HEADER, MEMBERS_HEADER, SUBMISSION_HEADER, TABLE_HEADER
from stack_state.site import Site
from submission.channel import ReplicaBounds
from submission.errors import SlipwayError
from submission.names import spellings_regex
from submission.stored import restore
from targets.channels import RouteMember, RoutingTable
from targets.kubernetes import endpoint, gateway, ownership, rollout, route
from targets.kubernetes.api import KINDS, Api, if_permitted
from targets.kubernetes.identity import connect, connect_to_remove
from targets.kubernetes.naming import COMPONENT, MANAGED, PART, Manifest, Owner, selector
from targets.kubernetes.waiting import Watched, await_endpoint
from targets.reporter import Reporter

_COMPONENT, _TABLE = "channel", "slipway/table"
_CONTROLLER_SECONDS = 120


def http_route(owner: Owner, table: RoutingTable) -> Manifest:
    """With every default written out, so that the stored object can be compared with it."""
    settings = table.route
    assert settings and settings.gateway

    def backend(name: str, weight: int) -> Manifest:
        service = Owner(name, owner.namespace, "").name
        # For the gateway's own errors. Predictors name themselves, since Traefik 3.7 can lose a backend's filter.
        who = [_setting("Response", {SUBMISSION_HEADER: name})]
        return {"group": "", "kind": "Service", "name": service, "port": 80, "weight": weight, "filters": who}

    def rule(match: Manifest, backends: list[Manifest]) -> Manifest:
        # A gateway cannot rewrite the model's name in a body, so the predictor is told the channel's.
        told = {CHANNEL_HEADER: table.channel, MEMBERS_HEADER: ",".join(sorted(table.members))}
        filters = [_setting("Request", told), _setting("Response", {TABLE_HEADER: table.routing_hash})]
        return {
            "matches": [{"path": {"type": "PathPrefix", "value": "/"}, **match}],
            "filters": filters,
            "backendRefs": backends,
            "timeouts": {"request": f"{settings.timeout_seconds}s"},
        }

    weighted = rule({}, [backend(name, share) for name, share in sorted(table.shares.items()) if share])
    asked_for = [rule({"headers": [_pin(name)]}, [backend(name, 1)]) for name in sorted(table.members)]
    parent = {"group": KINDS["HTTPRoute"][0].partition("/")[0], "kind": "Gateway", **gateway.parent(settings)}
    spec = {"parentRefs": [parent], "hostnames": [_host(owner, table)], "rules": [weighted, *asked_for]}
    metadata = owner.metadata(owner.name, _COMPONENT, "", settings.annotations | {_TABLE: table.model_dump_json()})
    return {"apiVersion": KINDS["HTTPRoute"][0], "kind": "HTTPRoute", "metadata": metadata, "spec": spec}


def url_of(owner: Owner, table: RoutingTable) -> str:
    assert table.route
    return f"{table.route.scheme}://{_host(owner, table)}{table.path}"


def routing_tables(api: Api) -> list[RoutingTable]:
    """Roles that may not list HTTPRoutes are those of a platform that has none."""
    with if_permitted():
        routes = api.find("HTTPRoute", selector({MANAGED: "slipway", COMPONENT: _COMPONENT}))
        return list(filter(None, map(_table_in, routes)))
    return []


def replicas_of(api: Api, owner: Owner) -> ReplicaBounds | None:
    """The most that any of its channels sets."""
    found = [
        each.replicas
        for each in routing_tables(api)
        if each.replicas and each.has_member(owner.submission_id, owner.backend)
    ]
    return (
        ReplicaBounds(min=max(each.min for each in found), max=max(each.effective_max for each in found))
        if found
        else None
    )


class GatewayRouter:
    def __init__(self, site: Site) -> None:
        self._site, self._owner = site, Owner.of(site)

    def read(self) -> RoutingTable | None:
        return _table_in(self._live(connect(self._site)))

    def matches(self, table: RoutingTable) -> bool:
        live = self._live(connect(self._site))
        return bool(live and _table_in(live) == table and live["spec"] == http_route(self._owner, table)["spec"])

    def write(self, table: RoutingTable, reporter: Reporter) -> str:
        api, manifest = connect(self._site), http_route(self._owner, table)
        ownership.reserve(api, self._owner)
        if live := self._live(api):
            before = _table_in(live)
            dropped = dict.fromkeys(before.route.annotations if before and before.route else ())
            annotations = dropped | manifest["metadata"]["annotations"]
            api.patch(
                "HTTPRoute", self._owner.name, {"metadata": {"annotations": annotations}, "spec": manifest["spec"]}
            )
        else:
            api.create(manifest)
        assert table.route
        seconds = min(_CONTROLLER_SECONDS, table.route.probe_seconds)
        gateway.await_acceptance(api, self._owner.name, seconds, reporter)
        return url_of(self._owner, table)

    def remove(self) -> None:
        if (api := connect_to_remove(self._site)) and (live := self._live(api)):
            ownership.remove_object(api, live)

    def resize(self, members: dict[str, RouteMember], reporter: Reporter | None) -> None:
        if not (api := connect_to_remove(self._site)):
            return
        grown = []
        for name, member in members.items():
            owner = Owner(name, self._owner.namespace, member.backend)
            bounds = replicas_of(api, owner) or member.own
            for service in api.find("InferenceService", owner.selector()):
                grown += [service["metadata"]["name"]] * _resize(api, owner, service, bounds)
        if reporter is None:
            return
        for name in grown:
            try:
                await_endpoint(Watched(api, "InferenceService", name), _CONTROLLER_SECONDS, reporter)
            except SlipwayError as error:
                raise SlipwayError(f"{name} does not get the replicas that the channel sets. {error}") from None

    def _live(self, api: Api) -> Manifest | None:
        found = api.get("HTTPRoute", self._owner.name)
        return found if found and self._owner.owns(found) else None


def _resize(api: Api, owner: Owner, service: Manifest, bounds: ReplicaBounds) -> bool:
    """As the member's own next `up` would declare it. Whether its minimum has risen."""
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    if (predictor["minReplicas"], predictor["maxReplicas"]) == (bounds.min, bounds.effective_max):
        return False
    rollout.set_bounds(Watched(api, "InferenceService", name), bounds)
    budget = api.get("PodDisruptionBudget", name)
    if bounds.min > 1 and budget is None:
        api.create(endpoint.disruption_budget(owner, name, service["metadata"]["labels"][PART]))
    elif bounds.min == 1 and budget:
        api.delete(budget)
    return bool(bounds.min > predictor["minReplicas"])


def _pin(member: str) -> Manifest:
    return {"type": "RegularExpression", "name": SUBMISSION_HEADER, "value": spellings_regex(member)}


def _setting(side: str, headers: dict[str, str]) -> Manifest:
    pairs = [{"name": name, "value": value} for name, value in headers.items()]
    return {"type": f"{side}HeaderModifier", f"{side.lower()}HeaderModifier": {"set": pairs}}


def _host(owner: Owner, table: RoutingTable) -> str:
    assert table.route
    return route.host_name(table.route, owner.namespace, owner.name)


def _table_in(found: Manifest | None) -> RoutingTable | None:
    text = found and found["metadata"].get("annotations", {}).get(_TABLE)
    return restore(RoutingTable, text) if text else None
