"""Manifests for a channel: its state and routing table, and the router that follows the table."""

import math

from targets.channels import ArenaFiles, ChannelState, RouteMember, RoutingTable
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests import pods, route
from targets.kubernetes.manifests.build import KEY_VARIABLES
from targets.kubernetes.manifests.inference_service import disruption_budget
from targets.kubernetes.naming import COMPONENT, ROUTER, Manifest, Owner, s3_secret_name

STATE_COMPONENT, POD_COMPONENT = "channel", "router"
STATE_KEY = "state.json"
_TABLE_KEY, _TABLE_FOLDER = "table.json", "/etc/slipway"
_SECRET_KEY, _SECRET_FOLDER = "secret.json", "/etc/slipway-arena"
# An arena's router has room for its full spools, and for converting a segment.
_SCRATCH_BYTES, _ARENA_SCRATCH_BYTES = 2**24, 2**30


def state_name(owner: Owner) -> str:
    """No other object's name has this dot."""
    return f"{owner.name}.channel"


def state_config_map(owner: Owner, state: ChannelState) -> Manifest:
    data = {STATE_KEY: state.model_dump_json(exclude_defaults=True)}

    def origin(name: str, member: RouteMember) -> str:
        return route.stable_origin(Owner(name, owner.namespace, ""), member.is_knative)

    files = ArenaFiles(f"{_SECRET_FOLDER}/{_SECRET_KEY}", f"{pods.SCRATCH}/spool", False)
    data[_TABLE_KEY] = state.router_file(origin, files).decode()
    metadata = owner.metadata(state_name(owner), STATE_COMPONENT)
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def secret_name(owner: Owner) -> str:
    return f"{owner.name}.arena"


def arena_secret(owner: Owner, data: str) -> Manifest:
    return pods.secret(owner.metadata(secret_name(owner), STATE_COMPONENT), {_SECRET_KEY: data})


def workload(owner: Owner, table: RoutingTable) -> list[Manifest]:
    """Returns the router's Service, Deployment and disruption budget. None depends on the members or the shares."""
    assert table.pods
    metadata, labels = owner.metadata(owner.name, POD_COMPONENT), owner.labels | {COMPONENT: POD_COMPONENT}
    spec = {
        "replicas": table.pods.cluster.router.replicas,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": metadata["labels"]}, "spec": _pod(owner, table, labels)},
    }
    return [
        route.service(owner.metadata(owner.name, "route"), labels),
        make_manifest("Deployment", metadata, spec),
        disruption_budget(metadata, labels),
    ]


def publication(owner: Owner, table: RoutingTable) -> Manifest | None:
    """Returns the Ingress, HTTPRoute or DomainMapping, if the platform has a host."""
    assert table.route and table.pods
    service, is_knative = workload(owner, table)[0], table.pods.cluster.mode == "knative"
    return route.external_route(owner, table.route, is_knative, owner.name, service) if table.route.host else None


def url(owner: Owner, table: RoutingTable) -> str:
    assert table.route
    if table.route.host:
        return f"{table.route.scheme}://{route.host_name(table.route, owner.namespace, owner.name)}{table.path}"
    assert table.pods
    return route.stable_origin(owner, False, table.pods.cluster.domain) + table.path


def _pod(owner: Owner, table: RoutingTable, labels: dict[str, str]) -> Manifest:
    assert table.pods
    cluster, drain = table.pods.cluster, math.ceil(table.pods.drain_seconds)
    size, lingering = cluster.router, cluster.deadlines.drain
    arguments = ["-m", "router", f"{_TABLE_FOLDER}/{_TABLE_KEY}", "--drain-seconds", str(drain)]
    variables, scratch = table.pods.s3_variables | size.env, _ARENA_SCRATCH_BYTES if table.arena else _SCRATCH_BYTES
    main: Manifest = pods.container(POD_COMPONENT, table.pods.image, [*arguments, "--host", "0.0.0.0"], variables) | {
        "ports": [{"containerPort": pods.PORT, "protocol": "TCP"}],
        "resources": pods.resources(size.cpus, size.memory_gib * pods.GIB, scratch, {}),
        "startupProbe": pods.probe("/healthz", 1, 120),
        "readinessProbe": pods.probe("/healthz", 2, 2),
        "livenessProbe": pods.probe("/healthz", 5, 6),
        **({"lifecycle": {"preStop": {"exec": {"command": ["sleep", str(lingering)]}}}} if lingering else {}),
    }
    main["volumeMounts"].append({"name": "table", "mountPath": _TABLE_FOLDER, "readOnly": True})
    # The default account has no access to S3, which the predictors' account may have.
    pod = pods.pod(cluster, size, ROUTER if table.arena else "default", main, scratch)
    if table.arena:
        main["volumeMounts"].append({"name": "arena", "mountPath": _SECRET_FOLDER, "readOnly": True})
        pod["volumes"].append({"name": "arena", "secret": {"secretName": secret_name(owner)}})
    if table.pods.has_s3_keys:
        main["env"] += [pods.env_from_secret(name, s3_secret_name(ROUTER)) for name in KEY_VARIABLES]
    source = {"name": state_name(owner), "items": [{"key": _TABLE_KEY, "path": _TABLE_KEY}]}
    pod["volumes"].append({"name": "table", "configMap": source})
    return pod | {
        "terminationGracePeriodSeconds": lingering + drain + 10,
        "topologySpreadConstraints": pods.spread(labels),
    }
