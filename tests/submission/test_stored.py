import json

import yaml

from components.providers.shared import RecordProvider, StressCheckProvider
from submission.platform import Platform
from submission.reading import read_platform
from submission.settings.gate import Gate
from submission.settings.serving import PredictorConfig
from submission.spec import Spec
from submission.stored import restore
from tests.cluster.rig.bench import BASICS, make_plan


def test_what_is_stored_comes_back_equal(root):
    for path in (root / "examples" / "platforms").glob("*.yaml"):
        spec = yaml.safe_load((root / "examples" / "smollm2-sst2.yaml").read_text())
        plan = make_plan(read_platform(path), **spec)
        back = restore(type(plan), plan.model_dump_json())
        assert (back, back.revision, back.model_dump_json()) == (plan, plan.revision, plan.model_dump_json())


def test_no_rule_is_applied_and_unknown_fields_are_passed_over():
    stored = {"model_repo": "not a repo!", "profile": "w2", "generation_params": {"top_k": -7.0, "later": 1}}
    spec = restore(Spec, stored)
    assert (spec.model_repo, spec.profile, repr(spec.generation_params.top_k)) == ("not a repo!", "w2", "-7")


def test_a_setting_that_a_release_adds_changes_no_resource():
    gate = Gate().model_dump(mode="json")
    earlier = {key: value for key, value in gate.items() if key != "pause"}
    assert StressCheckProvider.comparable("gate", json.dumps(earlier)) == StressCheckProvider.comparable(
        "gate", json.dumps(gate)
    )
    settings = Platform().model_dump(mode="json", exclude_none=True)
    assert RecordProvider.comparable("settings", settings | {"limits": {}}) == RecordProvider.comparable(
        "settings", settings
    )
    turned_off = settings | {"gate": {key: value for key, value in settings["gate"].items() if key != "max_perplexity"}}
    assert RecordProvider.comparable("settings", turned_off) != RecordProvider.comparable("settings", settings)


def test_pods_are_told_only_what_differs_from_the_defaults():
    plan = make_plan(Platform.model_validate(BASICS), generation_params={"top_k": 7, "temperature": 1})
    assert json.loads(plan.pod_config) == {
        "name": "m-v1",
        "model_name": "m_v1",
        "revision": plan.revision,
        "generation_params": {"top_k": 7},
        "serving": {"engine": "vllm"},
    }
    assert PredictorConfig.model_validate_json(plan.pod_config) == plan.predictor
