"""Every query that Slipway ships, on a real Prometheus that scrapes a real predictor; and the alerts under promtool."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import yaml

from submission.platform import Platform
from targets.kubernetes.manifests import endpoint, monitoring
from targets.kubernetes.rollout.workloads import wait_for_endpoint
from targets.tools import find_tool
from tests.cluster.rig.bench import BASICS, Notes, make_plan
from tests.support.minio import free_port, wait_until
from tests.support.slipway import QUICK
from tests.support.traffic import traffic

PROMETHEUS = "prometheus 2.34.*"
PROMTOOL = shutil.which("promtool") or shutil.which(Path(sys.executable).with_name("promtool"))
WATCHED = {
    "monitoring": {"operator": True, "prometheus": "http://p:9090"},
    "replicas": {"max": 2, "metric": "requests"},
}


def declared(platform):
    return {each["kind"]: each for each in monitoring.objects(platform)}


def scrape_config(monitor, kubeconfig):
    """What the Prometheus Operator makes of a PodMonitor, but with a shorter interval."""
    (scraped,) = monitor["spec"]["podMetricsEndpoints"]
    selected = [
        {
            "action": "keep",
            "source_labels": [f"__meta_kubernetes_pod_label_{re.sub(r'[./-]', '_', key)}"],
            "regex": value,
        }
        for key, value in monitor["spec"]["selector"]["matchLabels"].items()
    ]
    named = [
        {"source_labels": [f"__meta_kubernetes_{source}"], "target_label": name}
        for source, name in (("namespace", "namespace"), ("pod_name", "pod"))
    ]
    own = [
        {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in each.items()}
        for each in scraped["relabelings"]
    ]
    pods = {
        "role": "pod",
        "kubeconfig_file": str(kubeconfig),
        "namespaces": {"names": [monitor["metadata"]["namespace"]]},
    }
    return {
        "job_name": "slipway",
        "metrics_path": scraped["path"],
        "kubernetes_sd_configs": [pods],
        "relabel_configs": [*selected, *named, *own],
    }


@pytest.mark.slow
def test_every_query_finds_a_real_predictor(bench, cluster, tiny_hub, tmp_path):
    made = bench(image="serve:real", cluster=WATCHED, serving={"engine": "embedded", "max_queue": 1})
    plan, objects = make_plan(made.platform, generation_params=QUICK), declared(made.platform)
    build = [sys.executable, "-m", "quantize", tiny_hub.model_folder, plan.model.uri]
    subprocess.run(build, env=os.environ | cluster.store.environment(), check=True, capture_output=True)
    wait_for_endpoint(made.start_endpoint(plan, with_artifact=False), 120, Notes())
    url, address = made.publish(plan), f"127.0.0.1:{free_port()}"

    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule"]["spec"]))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(tmp_path / "rules.yaml")],
        "scrape_configs": [scrape_config(objects["PodMonitor"], tmp_path / "kubeconfig")],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    flags = [
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def ask(path, **query):
        with suppress(requests.ConnectionError):
            reply = requests.get(f"http://{address}/api/v1/{path}", params=query)
            assert reply.status_code in (200, 503), reply.text
            return reply.ok and reply.json()["data"]
        return None

    def measured(query):
        filled = {"$namespace": made.namespace, "$submission": "m_v1", "$__rate_interval": "1m"}
        found = ask("query", query=re.sub(r"\$\w+", lambda name: filled[name[0]], query))
        return found and [each["metric"] for each in found["result"] if float(each["value"][1]) > 0]

    dashboard = json.loads(objects["ConfigMap"]["data"]["slipway.json"])
    (scaled,) = endpoint.inference_service(made.owner, plan)["spec"]["predictor"]["autoScaling"]["metrics"]
    with cluster.plane.program([find_tool("prometheus", PROMETHEUS), *flags]), traffic(lambda: cluster.ask(url), 8):
        wait_until(lambda: measured(scaled["external"]["metric"]["query"]), what="KEDA's query")
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            series = wait_until(lambda target=target: measured(target["expr"]), what=target["expr"])
            assert series[0]["submission"] == "m_v1"
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(series[0])
        for variable in dashboard["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert measured(selector)[0][label] in (made.namespace, "m_v1")
        assert measured("up")[0]["deployment"] == f"{made.owner.endpoint_name(plan)}-predictor"

        def states():
            return {rule["name"]: (rule["health"], rule["state"]) for rule in ask("rules")["groups"][0]["rules"]}

        wait_until(lambda: states()["SlipwayQueueFull"] == ("ok", "pending"), what="the queue's alert")
        assert states()["SlipwayErrors"] == states()["SlipwayNoReadyPod"] == ("ok", "inactive")
        assert states()["SlipwaySlowReplies"][0] == "ok"


def series(name, values, submission="m_v1", deployment="old", **labels):
    labels |= {"namespace": "models", "deployment": deployment} | ({"submission": submission} if submission else {})
    return {
        "series": name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}",
        "values": values,
    }


def latencies(quick, slow):
    """So many a minute under 5 s, and so many between 8 and 12 s."""
    counts = {"5.0": quick, "8.0": quick, "12.0": quick + slow, "+Inf": quick + slow}
    return [series("slipway_request_seconds_bucket", f"0+{n}x30", le=le, route="predict") for le, n in counts.items()]


def statuses(**counts):
    return [
        series("slipway_requests_total", f"0+{n}x30", status=name[1:], route="predict") for name, n in counts.items()
    ]


ENDED = "1x5 stale"
WAS_READY = [series("slipway_ready", ENDED), series("up", ENDED)]
NO_POD = ("SlipwayNoReadyPod", {"severity": "critical"}, "m_v1 has no ready pod.")
STORIES = {
    "healthy": (
        [series("slipway_ready", "1x30"), series("up", "1x30"), *statuses(s200=99, s500=1), *latencies(95, 5)],
        None,
    ),
    "still starting": ([series("slipway_ready", "0x30"), series("up", "1x30")], None),
    "destroyed": (WAS_READY, None),
    "updated": (
        [*WAS_READY, series("slipway_ready", "_x3 1x30", deployment="new"), series("up", "_ 1x30", deployment="new")],
        None,
    ),
    "crashing": ([series("slipway_ready", ENDED), series("up", "1x5 0x25")], NO_POD),
    "its engine is down": ([series("slipway_ready", "1x5 0x25"), series("up", "1x30")], NO_POD),
    "without a node": ([*WAS_READY, series("kube_deployment_spec_replicas", "1x30", submission=None)], NO_POD),
    "failing": (
        statuses(s200=80, s503=20),
        ("SlipwayErrors", {"severity": "critical"}, "m_v1 fails 20% of its requests."),
    ),
    "bad requests": (statuses(s200=10, s400=90), None),
    "slow": (
        latencies(80, 20),
        (
            "SlipwaySlowReplies",
            {"severity": "warning", "percentile": "p90"},
            "m_v1 has a p90 of 10s, and the gate allows 5 s.",
        ),
    ),
    "overloaded": (
        statuses(s200=99, s429=1),
        ("SlipwayQueueFull", {"severity": "warning"}, "m_v1 turns requests away: its queue is full."),
    ),
}


@pytest.mark.skipif(not PROMTOOL, reason="it needs promtool, which .ci/promtool unpacks")
@pytest.mark.parametrize("story", STORIES)
def test_each_alert_fires_for_its_fault_and_no_other(tmp_path, story):
    rules = declared(Platform.model_validate(BASICS | {"cluster": WATCHED}))["PrometheusRule"]["spec"]
    given, firing = STORIES[story]
    expected = {rule["alert"]: [] for rule in rules["groups"][0]["rules"]}
    if firing:
        name, labels, summary = firing
        labels = labels | {"namespace": "models", "submission": "m_v1"}
        expected[name] = [{"exp_labels": labels, "exp_annotations": {"summary": summary}}]
    cases = [{"eval_time": "20m", "alertname": name, "exp_alerts": alerts} for name, alerts in expected.items()]
    test = {
        "rule_files": ["rules.yaml"],
        "tests": [{"interval": "1m", "input_series": given, "alert_rule_test": cases}],
    }
    for name, document in (("rules.yaml", rules), ("test.yaml", test)):
        (tmp_path / name).write_text(yaml.safe_dump(document))
    command = [PROMTOOL, "test", "rules", "test.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
