import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from checks import preflight
from stack_state.site import Site
from submission.errors import RefusedError
from submission.facts import ModelFacts
from submission.names import kubernetes_name
from submission.platform import Platform
from submission.reading import read_platform
from submission.settings.cluster import ReplicaBounds
from submission.settings.engines import EngineConfig
from submission.settings.serving import PredictorConfig
from submission.spec import Spec
from targets.kubernetes import render
from targets.kubernetes.host import updates
from targets.kubernetes.manifests import build, endpoint, inference_service, pods, route, scaling
from targets.kubernetes.naming import Owner, predictor_name
from targets.shared_resources import admit
from tests.cluster.rig.bench import BASICS, make_plan
from tests.cluster.rig.containers import expand

GIB = 2**30
OWNER = Owner("m_v1", "models", "ourbackend")
IDS = st.from_regex(r"[a-z0-9]([a-z0-9_-]{0,61}[a-z0-9])?", fullmatch=True)
TRICKY = st.lists(st.sampled_from([*"${}()\\\"' \né\u2028", "$(HOME)", "{{ .Name }}", "\\u0024"]), min_size=1).map(
    "".join
)


def platform(**settings):
    return Platform.model_validate(BASICS | settings)


def predictor(plan):
    return endpoint.inference_service(OWNER, plan)["spec"]["predictor"]


def test_five_keys_are_enough_to_render():
    plan = make_plan(platform(), reward_repo="acme/reward")
    manifests = render.objects(OWNER, plan, has_token=False)
    assert [each["kind"] for each in manifests] == ["Secret", "Job", "Secret", "Job", "InferenceService", "Service"]
    assert list(yaml.safe_load_all(render.to_yaml(manifests))) == manifests
    assert predictor(plan)["storageUris"] == [
        {"uri": f"s3://the-models/m-v1/{plan.model.digest}/", "mountPath": "/mnt/models/model"},
        {"uri": f"s3://the-rewards/m-v1_reward/{plan.reward.digest}/", "mountPath": "/mnt/models/reward"},
    ]
    (container,) = predictor(plan)["containers"]
    assert container["name"] == "kserve-container"
    assert " ".join(container["command"] + container["args"]).startswith(
        "python -m serving --model /mnt/models/model --reward /mnt/models/reward"
    )
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_the_job_asks_for_no_gpu_and_takes_keys_only_from_secrets():
    by_keys, by_role = platform(), platform(cluster={"oidc_provider_arn": "arn:aws:iam::123456789012:oidc-provider/o"})
    secrets = {}
    for name, settings in (("keys", by_keys), ("role", by_role)):
        (container,) = build.job(OWNER, settings, make_plan(settings).model)["spec"]["template"]["spec"]["containers"]
        assert set(container["resources"]["limits"]) == {"memory"}
        secrets[name] = [each["name"] for each in container["env"] if "valueFrom" in each]
    assert secrets == {"keys": ["HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "role": ["HF_TOKEN"]}


@given(TRICKY)
def test_submitted_text_reaches_the_predictor_as_it_is(text):
    plan = make_plan(platform(), generation_params={"stopping_words": [text[:200]]})
    container = predictor(plan)["containers"][0]
    assert "{{" not in json.dumps(container)
    value = next(each["value"] for each in container["env"] if each["name"] == "SLIPWAY_PREDICTOR")
    assert PredictorConfig.model_validate_json(expand(value, {"HOME": "/scratch"})) == plan.predictor


def test_templates_too_long_for_a_variable_are_refused():
    templates = dict.fromkeys(("memory_template", "prompt_template", "response_template"), "$" * 4096)
    with pytest.raises(RefusedError, match="Shorten them"):
        predictor(make_plan(platform(), formatter=templates, reward_formatter=templates))


def test_disk_shared_memory_and_deadlines_grow_with_the_artifact():
    def sizes(size):
        plan = make_plan(platform(), size=size)
        pod = predictor(plan)
        return (
            pod["containers"][0]["resources"]["requests"]["ephemeral-storage"],
            pod["volumes"][1]["emptyDir"]["sizeLimit"],
            inference_service.read_start_seconds(endpoint.inference_service(OWNER, plan)),
            build.job(OWNER, plan.platform, plan.model)["spec"]["activeDeadlineSeconds"],
        )

    assert sizes(8 * GIB) == ("13Gi", "1536Mi", 1220, 1860)
    assert sizes(64 * GIB) == ("76Gi", "5Gi", 3460, 8580)


def test_an_unquantized_70b_gets_several_gpus():
    shape = {"layers": 80, "heads": 64, "kv_heads": 8, "head_size": 128, "vocabulary": 128_256, "context": 8192}
    sizes = {"parameters": 70 * 10**9, "source_bytes": 141 * 10**9, "artifact_bytes": 141 * 10**9}
    facts = ModelFacts(commit="c" * 40, architecture="llama", **sizes, **shape)
    chosen = preflight.check_submission(Spec(model_repo="acme/large"), platform(), facts, None).serving_class
    limits = predictor(make_plan(platform(), serving_class=chosen))["containers"][0]["resources"]["limits"]
    assert (chosen, limits["nvidia.com/gpu"]) == ("large-2", "2")


def test_the_cost_of_an_update():
    def cost(running_class, **cluster):
        settings = platform(cluster={"replicas": {"min": 2}, **cluster})
        running = endpoint.inference_service(OWNER, make_plan(settings, serving_class=running_class))
        return scaling.describe_cost(make_plan(settings, serving_class="large-2"), [running])

    assert cost("small").startswith("The update needs 4 extra GPUs")
    assert cost("small", strategy="recreate").startswith("The update needs 2 extra GPUs")
    assert cost("large-4", strategy="recreate").startswith("The update needs no extra GPUs")


def test_the_cost_of_an_update_counts_a_channels_replicas_without_a_gateway(monkeypatch):
    monkeypatch.setattr(updates, "connect", lambda site: None)
    monkeypatch.setattr(updates.channel_replicas, "replica_bounds", lambda api, owner: ReplicaBounds(min=3))
    old, new = (make_plan(platform(), serving_class=name) for name in ("small", "large-2"))
    cost = updates.describe_cost(Site.for_stack(platform(), "m_v1", "0" * 8), new, old)
    assert cost.startswith("The update needs 6 extra GPUs")


def test_the_cost_of_a_first_engine_names_its_gpus():
    def cost(**size):
        settings = platform(cluster={"replicas": {"min": 2}}, serving_classes=[{"name": "big", "gpus": 2, **size}])
        plan = make_plan(settings).with_engine(EngineConfig())
        return admit(Site.for_stack(settings, "m_v1", "ours"), plan, None, {})

    assert cost() == ["starts an engine: 2 × GPU of the class big for each of 2 replicas"]
    assert cost(node_selector={"nvidia.com/gpu.product": "NVIDIA-L40S"})[0].startswith("starts an engine: 2 × L40S")


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        ({"image": "registry.example/slipway:2"}, True),
        ({"cluster": {"mode": "knative"}}, True),
        ({"cluster": {"image_pull_secrets": ["registry"]}}, True),
        ({"cluster": {"deadlines": {"drain": 9}}}, True),
        ({"cluster": {"deadlines": {"start": 9}}}, True),
        ({"serving_classes": [{"name": "small", "node_selector": {"gpu": "l4"}}]}, True),
        ({"build_image": "registry.example/build:2"}, False),
        ({"cluster": {"replicas": {"min": 3}, "strategy": "recreate", "context": "mine"}}, False),
        ({"cluster": {"deadlines": {"build": 9, "controller": 9}, "build": {"cpus": 9}}}, False),
        ({"route": {"host": "{name}.example.com"}}, False),
    ],
)
def test_the_revision_changes_exactly_when_the_pod_does(change, is_new):
    before, after = make_plan(platform()), make_plan(platform(**change))
    assert (after.revision != before.revision) == is_new
    scaling = {"minReplicas": 0, "maxReplicas": 0}
    assert (predictor(after) | scaling != predictor(before) | scaling) == is_new


@given(IDS, st.sampled_from(["a", "models", "n" * 32]))
def test_every_name_is_one_that_kserve_can_serve(identifier, namespace):
    owner, plan = Owner(identifier, namespace, "b"), make_plan(platform(namespace=namespace), identifier)
    for name in (owner.name, owner.endpoint_name(plan), owner.job_name(plan.model)):
        assert re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name)
        assert len(name) <= 47 and len(name + namespace) <= 52


KEDA = {"replicas": {"max": 2, "metric": "requests"}, "monitoring": {"prometheus": "http://p:9090"}}


@given(IDS | st.integers(30, 63).map("a".__mul__), st.sampled_from(["a", "slipway", "n" * 32]))
def test_every_name_that_kserve_and_keda_derive_fits_a_label(identifier, namespace):
    plan = make_plan(platform(namespace=namespace, cluster=KEDA), identifier)
    service = predictor_name(Owner(identifier, namespace, "b").endpoint_name(plan))
    assert max(map(len, [f"keda-hpa-{service}", f"isvc.{service}", f"{service}-{namespace}"])) <= 63
    # The query finds pods by this prefix, and Kubernetes keeps 58 characters of a generated name's.
    assert len(f"{service}-") <= 58


def test_a_revision_keeps_its_longer_name_if_it_began_with_it_or_has_no_keda():
    owner, new = Owner("a" * 36, "slipway", "b"), make_plan(platform(cluster=KEDA), "a" * 36)
    for plan in (new.model_copy(update={"pod_format": 2}), make_plan(platform(), "a" * 36)):
        assert owner.endpoint_name(plan) == f"{'a' * 36}-{plan.revision}"
    assert len(owner.endpoint_name(new)) == 44


def test_no_id_gives_the_name_of_another_submissions_revision():
    revision = OWNER.endpoint_name(make_plan(platform()))
    for taken in (revision, predictor_name(revision), f"{predictor_name(revision)}-00001"):
        assert kubernetes_name(taken, "models") == taken
        assert Owner(taken, "models", "b").name != taken


def test_a_host_template_gives_an_ingress_and_the_url():
    settings = {"host": "{name}.{namespace}.example.com", "tls_secret": "wildcard", "ingress_class": "nginx"}
    plan = make_plan(platform(route=settings))
    assert route.route_url(OWNER, plan) == "https://m-v1.models.example.com/v1/models/m-v1:predict"
    assert route.route_objects(OWNER, plan)[1]["spec"]["tls"] == [
        {"hosts": ["m-v1.models.example.com"], "secretName": "wildcard"}
    ]
    assert route.candidate_objects(OWNER, plan) == [], "an unchecked revision is not published"


def test_knative_gives_an_unchecked_revision_no_public_host():
    service = endpoint.inference_service(OWNER, make_plan(platform(cluster={"mode": "knative"})))
    assert service["metadata"]["labels"]["networking.knative.dev/visibility"] == "cluster-local"


def test_checking_through_an_ingress_needs_a_host():
    with pytest.raises(RefusedError, match=r"also needs route\.host"):
        route.candidate_url(OWNER, make_plan(platform(cluster={"reach": "ingress"})))


def test_a_revision_that_looks_like_a_number_is_quoted():
    assert render.to_yaml([{"revision": "1234e567"}]) == 'revision: "1234e567"\n'


@pytest.mark.parametrize(
    ("size", "text"), [(1, "1Mi"), (GIB, "1Gi"), (GIB + 1, "1025Mi"), (2**40, "1Ti"), (2**50, "1024Ti")]
)
def test_quantities(size, text):
    assert pods.quantity(size) == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"route": {"host": "models.example.com"}}, "must contain {name}"),
        ({"route": {"host": "https://{name}.example.com"}}, "without scheme or port"),
        ({"route": {"host": "{name}.{tenant}.example.com"}}, "lower-case host name"),
        ({"cluster": {"buckets": {"kms_key": "alias/models"}}}, "the ARN of a KMS key or of its alias"),
        ({"cluster": {"buckets": {"kms_key": "arn:aws:s3:::models"}}}, "the ARN of a KMS key or of its alias"),
        ({"cluster": {"open_endpoints": "true"}}, "must be a list of ids or patterns"),
        ({"cluster": {"open_endpoints": True}}, "must be a list of ids or patterns"),
        ({"cluster": {"replicas": {"min": 0}}}, "only mode: knative"),
        ({"cluster": {"replicas": {"min": 3, "max": 2}}}, "below min"),
        ({"cluster": {"replicas": {"target": 150}}}, "at most 100"),
        ({"cluster": {"build": {"env": {"HF_TOKEN": "x"}}}}, "looks like a secret"),
        ({"serving_classes": [{"name": "a", "env": {"PYTHONPATH": "x"}}]}, "reserved"),
        ({"serving_classes": [{"name": "a", "tolerations": [{"effect": "NoSchedule"}]}]}, "needs a key"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        platform(**settings)


def test_the_example_platforms_render(root):
    examples = sorted((root / "examples" / "platforms").glob("*.yaml"))
    assert len(examples) >= 2
    for path in examples:
        assert "InferenceService" in render.to_yaml(render.objects(OWNER, make_plan(read_platform(path)), True))


def test_only_the_downloader_of_a_new_revision_gets_the_iam_role_and_an_old_one_keeps_its_pod():
    new = make_plan(platform())
    old = new.model_copy(update={"pod_format": 1})
    before, after = (endpoint.inference_service(OWNER, plan) for plan in (old, new))
    skipped = after["metadata"]["annotations"].pop("eks.amazonaws.com/skip-containers").split(",")
    assert "kserve-container" in skipped and "storage-initializer" not in skipped
    spread = after["spec"]["predictor"].pop("topologySpreadConstraints")
    assert [each["topologyKey"] for each in spread] == ["kubernetes.io/hostname", "topology.kubernetes.io/zone"]
    graces = [each["spec"]["predictor"].pop("terminationGracePeriodSeconds") for each in (before, after)]
    assert before == after and graces == [40, 315]


def test_scaling_on_requests_is_what_kserves_keda_support_takes():
    def plan(**replicas):
        settings = {"replicas": {"max": 4, **replicas}, "monitoring": {"prometheus": "http://p:9090"}}
        return make_plan(platform(cluster=settings))

    service = endpoint.inference_service(OWNER, plan(metric="requests"))
    assert service["metadata"]["annotations"]["serving.kserve.io/autoscalerClass"] == "keda"
    (metric,) = service["spec"]["predictor"]["autoScaling"]["metrics"]
    assert (metric["type"], metric["external"]["target"]["value"]) == ("External", "24")
    assert "scaleMetric" not in predictor(plan(metric="requests", target=200)), "its webhook refuses that"
    assert plan().revision == plan(metric="cpu").revision != plan(metric="requests").revision
    assert plan(metric="requests").revision == plan(metric="requests", target=8, min=2).revision


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cluster": {"replicas": {"metric": "requests"}}}, "also needs monitoring.prometheus"),
        ({"cluster": {"mode": "knative", "replicas": {"metric": "cpu"}}}, "knative scales on requests"),
        ({"route": {"gateway": {"name": "g"}}}, "also needs host"),
        ({"route": {"gateway": {"name": "g"}, "host": "{name}.a.b", "tls_secret": "c"}}, "holds the certificate"),
        ({"route": {"gateway": {"name": "g"}, "host": "{name}.a.b"}, "cluster": {"mode": "knative"}}, "of its own"),
        (
            {"cluster": {"network_policy": {"from_namespaces": [], "s3_cidrs": ["s3.example.com"]}}},
            "range of addresses",
        ),
    ],
)
def test_second_day_settings_that_cannot_work(settings, message):
    with pytest.raises(ValidationError, match=message):
        platform(**settings)
