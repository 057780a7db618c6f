"""The states that test_workflows.py does not reach: half-finished updates, inactive stacks and clusters."""

import pytest

from fleet.preview.effects import changed_fields, teardown_effects, update_effects
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from submission.facts import ModelFacts, PreflightFindings
from submission.plan import ArtifactPlan, Plan, build_digest
from submission.platform import Platform
from submission.spec import Spec

CLUSTER = {"target": "kubernetes", "namespace": "n", "image": "i:1", "models_bucket": "aaa", "rewards_bucket": "bbb"}


def recorded(commit="a" * 40, active=True, **settings):
    platform = Platform.model_validate(settings)
    sizes = {"parameters": 8 * 10**9, "source_bytes": 16_060_000_000, "artifact_bytes": 9_080_000_000}
    facts = ModelFacts.model_construct(commit=commit, architecture="LlamaForCausalLM", **sizes)
    digest = build_digest(commit, "w8a16", "model")
    place = {"bucket": "aaa", "prefix": f"m-v1/{digest}/", "digest": digest}
    plan = Plan(
        submission_id="m_v1",
        spec=Spec(model_repo="acme/m"),
        platform=platform,
        model=ArtifactPlan(role="model", source="acme/m", profile="w8a16", facts=facts, **place),
        findings=PreflightFindings(memory_bytes=1, serving_class="small" if platform.target == "kubernetes" else None),
    )
    return SubmissionRecord(plan=plan, site=Site.for_stack(platform, "m_v1", "backend"), active=active)


def resource(kind, **outputs):
    return {"type": f"pulumi-python:dynamic/slipway:{kind}", "custom": True, "outputs": outputs}


def state_of(record, without="nothing", leftovers=()):
    model, revision = record.plan.model, record.plan.revision
    ready = resource("Readiness", revision=revision)
    if record.plan.platform.target == "local":
        ready = resource("Predictor", config=record.plan.predictor.model_dump_json())
    serving = [resource("Berth", revision=revision), ready, resource("StressCheck", revision=revision)]
    made = [resource("Prefix", digest=model.digest), resource("Build", uri=model.uri), *serving * record.active]
    root = {"type": "pulumi:pulumi:Stack", "outputs": {"record": record.model_dump_json()}}
    return StackSnapshot({"resources": [root, *leftovers, *(each for each in made if without not in each["type"])]})


def kinds(state, after):
    return [effect.kind for effect in update_effects(state, after)]


def test_a_rebuild_and_a_teardown_give_their_size():
    before, after = recorded(), recorded("b" * 40)
    assert update_effects(state_of(before), after)[0].text == "a rebuild of the model (16.1 GB read, 9.1 GB written)"
    assert [change.field for change in changed_fields(before, after)] == ["model_commit"]
    assert teardown_effects(state_of(before))[0].text == "a teardown of its endpoint and 9.1 GB of artifacts"
    assert teardown_effects(None) == []


@pytest.mark.parametrize(
    ("lost", "repair"), [("Build", ["build"]), ("Predictor", ["endpoint", "check"]), ("Check", ["check"])]
)
def test_what_a_refresh_found_gone_is_made_again(lost, repair):
    assert kinds(state_of(recorded(), without=lost), recorded()) == repair


def test_what_a_failed_update_left_is_removed():
    assert kinds(state_of(recorded(), leftovers=[resource("Berth", revision="0123abcd")]), recorded()) == ["cleanup"]


def test_an_inactive_stack_gets_no_endpoint():
    state = state_of(recorded(active=False))
    assert kinds(state, recorded(active=False)) == []
    assert kinds(state, recorded("b" * 40, active=False)) == ["build"]


@pytest.mark.parametrize(
    ("change", "field", "expected"),
    [
        ({"image": "i:2"}, "platform.image", ["endpoint", "check"]),
        ({"cluster": {"replicas": {"min": 2}}}, "platform.cluster.replicas.min", ["settings"]),
        ({"gate": {"latency": {"p90": 4}}}, "platform.gate.latency.p90", ["check"]),
    ],
)
def test_a_clusters_settings(change, field, expected):
    before, after = recorded(**CLUSTER), recorded(**CLUSTER | change)
    assert kinds(state_of(before), after) == expected
    assert [each.field for each in changed_fields(before, after)] == [field]


def test_downtime_is_called_so():
    cluster = CLUSTER | {"cluster": {"strategy": "recreate"}}
    assert "downtime" in update_effects(state_of(recorded(**cluster)), recorded(**cluster | {"image": "i:2"}))[0].text
