"""Manifests for `cluster.monitoring.operator`: a PodMonitor, alerting rules and a Grafana dashboard."""

from importlib.resources import files

from submission.platform import Platform
from targets.kubernetes.client.api import make_manifest
from targets.kubernetes.manifests.accounts import platform_metadata
from targets.kubernetes.manifests.pods import PORT
from targets.kubernetes.naming import COMPONENT, PART_OF, Manifest

_BY = "by (namespace, submission)"
_MIN_ALERT_ERROR_RATE = 0.05


def objects(platform: Platform) -> list[Manifest]:
    if not platform.cluster.monitoring.operator:
        return []
    rules = {"groups": [{"name": f"slipway-{platform.namespace}", "rules": _alerts(platform)}]}
    return [
        _operator_object(platform, "PodMonitor", _pod_monitor_spec()),
        _operator_object(platform, "PrometheusRule", rules),
        _dashboard(platform),
    ]


def _operator_object(platform: Platform, kind: str, spec: Manifest) -> Manifest:
    metadata = platform_metadata(platform, "slipway")
    metadata["labels"] = platform.cluster.monitoring.labels | metadata["labels"]
    return make_manifest(kind, metadata, spec)


def _pod_monitor_spec() -> Manifest:
    def label(name: str, source: str, **more: str) -> Manifest:
        sources = [f"__meta_kubernetes_pod_label_{source}"]
        return {"action": "replace", "sourceLabels": sources, "targetLabel": name, **more}

    relabelings = [
        # The port has no name, and the operator's field for a number differs between its releases.
        {"action": "keep", "sourceLabels": ["__meta_kubernetes_pod_container_port_number"], "regex": str(PORT)},
        label("submission", "slipway_submission"),
        label("revision", "slipway_part"),
        label("shared_engine", "slipway_engine"),
        label("deployment", "serving_kserve_io_inferenceservice", replacement="${1}-predictor"),
    ]
    return {
        "selector": {
            "matchLabels": {PART_OF: "slipway"},
            "matchExpressions": [{"key": COMPONENT, "operator": "In", "values": ["predictor", "engine", "router"]}],
        },
        "podMetricsEndpoints": [{"path": "/metrics", "interval": "15s", "relabelings": relabelings}],
    }


def _alerts(platform: Platform) -> list[Manifest]:
    scope = f'namespace="{platform.namespace}",submission!=""'

    def requests(status: str) -> str:
        return f'sum {_BY} (rate(slipway_requests_total{{{scope},status=~"{status}"}}[5m]))'

    # The alert skips a submission that is still starting, or was destroyed, deactivated or scaled to zero.
    # An unscheduled pod is not scraped, so only kube-state-metrics can say that it is wanted.
    was_ready = f"max_over_time(slipway_ready{{{scope}}}[1d]) == 1"
    wanted = f'up{{{scope}}} or kube_deployment_spec_replicas{{namespace="{platform.namespace}"}} > 0'
    down = (
        f"max {_BY} ({was_ready} and on (namespace, deployment) ({wanted})) "
        f"unless on (namespace, submission) slipway_ready{{{scope}}} == 1"
    )
    failing = f"{requests('5..')} / {requests('.+')} > {max(_MIN_ALERT_ERROR_RATE, platform.gate.max_error_rate):g}"
    seconds = f'sum by (namespace, submission, le) (rate(slipway_request_seconds_bucket{{{scope},route!="score"}}[5m]))'
    slow = [
        _alert(
            "SlipwaySlowReplies",
            f"histogram_quantile({float(rank[1:]) / 100:g}, {seconds}) > {budget:g}",
            "10m",
            f"has a {rank} of {{{{ $value | humanizeDuration }}}}, and the gate allows {budget:g} s",
            percentile=rank,
        )
        for rank, budget in platform.gate.latency.items()
    ]
    error_summary = "fails {{ $value | humanizePercentage }} of its requests"
    return [
        _alert("SlipwayNoReadyPod", down, "2m", "has no ready pod", severity="critical"),
        _alert("SlipwayErrors", failing, "5m", error_summary, severity="critical"),
        *slow,
        _alert("SlipwayQueueFull", f"{requests('429')} > 0", "5m", "turns requests away: its queue is full"),
        *_engine_alerts(platform),
    ]


def _engine_alerts(platform: Platform) -> list[Manifest]:
    scope, by = f'namespace="{platform.namespace}",submission="",shared_engine!=""', "(namespace, shared_engine)"
    wanted = f'up{{{scope}}} or kube_deployment_spec_replicas{{namespace="{platform.namespace}"}} > 0'
    down = (
        f"max by {by} (max_over_time(slipway_ready{{{scope}}}[1d]) == 1 and on (namespace, deployment) ({wanted})) "
        f"unless on {by} slipway_ready{{{scope}}} == 1"
    )
    queueing = f"sum by {by} (slipway_engine_queued{{{scope}}}) > 0"
    subject = "The engine {{ $labels.shared_engine }}"
    return [
        _alert("SlipwayEngineDown", down, "2m", "has no ready pod", subject, severity="critical"),
        _alert("SlipwayEngineSaturated", queueing, "15m", "keeps calls waiting, and needs more replicas", subject),
    ]


def _alert(
    name: str, expression: str, duration: str, text: str, subject: str = "{{ $labels.submission }}", **labels: str
) -> Manifest:
    return {
        "alert": name,
        "expr": expression,
        "for": duration,
        "labels": {"severity": "warning", **labels},
        "annotations": {"summary": f"{subject} {text}."},
    }


def _dashboard(platform: Platform) -> Manifest:
    """Returns the ConfigMap, labelled for Grafana's sidecar. The dot keeps its name apart from any submission's."""
    metadata = platform_metadata(platform, "slipway.dashboard")
    metadata["labels"] = metadata["labels"] | {"grafana_dashboard": "1"}
    data = {"slipway.json": files(__package__).joinpath("dashboard.json").read_text(encoding="utf-8")}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
