"""The objects of `cluster.monitoring.operator`: what is scraped, what raises an alert, and the dashboard."""

from importlib.resources import files

from submission.platform import Platform
from targets.kubernetes.accounts import shared_metadata
from targets.kubernetes.api import KINDS
from targets.kubernetes.endpoint import PORT
from targets.kubernetes.naming import COMPONENT, MANAGED, Manifest

_BY = "by (namespace, submission)"
_TOLERATED_ERRORS = 0.05


def objects(platform: Platform) -> list[Manifest]:
    if not platform.cluster.monitoring.operator:
        return []
    rules = {"groups": [{"name": f"slipway-{platform.namespace}", "rules": _alerts(platform)}]}
    return [
        _selected(platform, "PodMonitor", _scraping()),
        _selected(platform, "PrometheusRule", rules),
        _dashboard(platform),
    ]


def _selected(platform: Platform, kind: str, spec: Manifest) -> Manifest:
    metadata = shared_metadata(platform, "slipway")
    metadata["labels"] = platform.cluster.monitoring.labels | metadata["labels"]
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata, "spec": spec}


def _scraping() -> Manifest:
    def label(name: str, source: str, **more: str) -> Manifest:
        return {
            "action": "replace",
            "sourceLabels": [f"__meta_kubernetes_pod_label_{source}"],
            "targetLabel": name,
            **more,
        }

    relabelings = [
        # The port has no name, and the operator's field for a number differs between its releases.
        {"action": "keep", "sourceLabels": ["__meta_kubernetes_pod_container_port_number"], "regex": str(PORT)},
        label("submission", "slipway_submission"),
        label("revision", "slipway_part"),
        label("deployment", "serving_kserve_io_inferenceservice", replacement="${1}-predictor"),
    ]
    return {
        "selector": {"matchLabels": {MANAGED: "slipway", COMPONENT: "predictor"}},
        "podMetricsEndpoints": [{"path": "/metrics", "interval": "15s", "relabelings": relabelings}],
    }


def _alerts(platform: Platform) -> list[Manifest]:
    ours = f'namespace="{platform.namespace}",submission!=""'

    def requests(status: str) -> str:
        return f'sum {_BY} (rate(slipway_requests_total{{{ours},status=~"{status}"}}[5m]))'

    # One that is still starting has never been ready. One that was destroyed, deactivated or scaled to nothing is not
    # wanted. A pod without a node is no target, so only kube-state-metrics can say that it is wanted.
    was_ready = f"max_over_time(slipway_ready{{{ours}}}[1d]) == 1"
    wanted = f'up{{{ours}}} or kube_deployment_spec_replicas{{namespace="{platform.namespace}"}} > 0'
    down = (
        f"max {_BY} ({was_ready} and on (namespace, deployment) ({wanted})) "
        f"unless on (namespace, submission) slipway_ready{{{ours}}} == 1"
    )
    failing = f"{requests('5..')} / {requests('.+')} > {max(_TOLERATED_ERRORS, platform.gate.max_error_rate):g}"
    seconds = f'sum by (namespace, submission, le) (rate(slipway_request_seconds_bucket{{{ours},route!="score"}}[5m]))'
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
    return [
        _alert("SlipwayNoReadyPod", down, "2m", "has no ready pod", severity="critical"),
        _alert(
            "SlipwayErrors",
            failing,
            "5m",
            "fails {{ $value | humanizePercentage }} of its requests",
            severity="critical",
        ),
        *slow,
        _alert("SlipwayQueueFull", f"{requests('429')} > 0", "5m", "turns requests away: its queue is full"),
    ]


def _alert(name: str, expression: str, lasting: str, text: str, **labels: str) -> Manifest:
    return {
        "alert": name,
        "expr": expression,
        "for": lasting,
        "labels": {"severity": "warning", **labels},
        "annotations": {"summary": f"{{{{ $labels.submission }}}} {text}."},
    }


def _dashboard(platform: Platform) -> Manifest:
    """Grafana's sidecar finds it by its label. The dot keeps its name from being any submission's."""
    metadata = shared_metadata(platform, "slipway.dashboard")
    metadata["labels"] = metadata["labels"] | {"grafana_dashboard": "1"}
    data = {"slipway.json": files(__package__).joinpath("dashboard.json").read_text(encoding="utf-8")}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
