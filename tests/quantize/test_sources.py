"""Tests which files count as the model: subfolders, an adapter beside other files, and an adapter's base."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from components.planning.planner import Planner
from quantize.build import build
from quantize.command import main
from stack_state.records import SubmissionRecord
from storage.cache import cache_folder
from storage.manifest import MANIFEST
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError
from submission.platform import Platform
from submission.reading import parse_submission
from submission.settings.engines import NO_ADAPTERS
from submission.spec import Spec
from tests.support.checkpoints import edited_json, edited_tensors, load_tensors
from tests.support.hub import NARROW_TOKEN, TOKEN

IDS = torch.tensor([[5, 9, 200, 31, 7]])
CAUSAL = transformers.AutoModelForCausalLM
SETTINGS = "adapter_config.json"
QUANTIZED_FROM = {"tags": ["llama", "base_model:acme/base", "base_model:quantized:acme/base"]}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    """Shares transformers' cached results between tests, but no facts, since the fake Hub reuses its commits."""
    monkeypatch.setenv("SLIPWAY_CACHE", str(tmp_path_factory.getbasetemp() / "sources-cache"))
    forget_facts()


def forget_facts():
    shutil.rmtree(cache_folder() / "preflight", ignore_errors=True)


@pytest.fixture
def base(pristine):
    return pristine("llama", dtype="float32")


@pytest.fixture
def other(pristine):
    return pristine("llama", dtype="float32", seed=1)


def lora(folder, base, named="acme/base", loader=CAUSAL, task_type=None, **written):
    torch.manual_seed(1)
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type=task_type)
    model = get_peft_model(loader.from_pretrained(base, **({"num_labels": 1} if task_type else {})), config)
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    with edited_json(folder / SETTINGS) as settings:
        settings.update(base_model_name_or_path=str(named), **written)
    return folder


def plan(previous=None, platform=None, token=None, **fields):
    merging = (platform or Platform()).model_copy(update={"engines": NO_ADAPTERS})
    return Planner(merging, previous, token).plan(Spec(profile="none", **fields), "a")


def built(artifact, folder):
    """Runs the plan's own command line."""
    _, _, source, _, *options = artifact.build_arguments()
    assert main([source, str(folder), *options]) == 0
    return folder


def assert_same_logits(folder, reference):
    with torch.no_grad():
        torch.testing.assert_close(CAUSAL.from_pretrained(folder)(IDS).logits, reference(IDS).logits, atol=1e-4, rtol=0)


def trained(base, adapter):
    return PeftModel.from_pretrained(CAUSAL.from_pretrained(base), adapter)


@pytest.fixture
def nested(hub, base, other, tmp_path):
    """acme/runs has two models and an adapter, each in a folder."""
    shutil.copytree(base, tmp_path / "runs" / "first")
    shutil.copytree(other, tmp_path / "runs" / "run 2" / "final")
    lora(tmp_path / "runs" / "lora", base)
    hub.publish("acme/runs", tmp_path / "runs")
    return tmp_path / "runs"


def test_two_subfolders_of_one_commit_share_nothing(nested, tmp_path):
    urls = [f"https://huggingface.co/acme/runs/tree/main/{path}" for path in ("first", "run%202/final/")]
    files = [parse_submission(f"model_repo: {url}", tmp_path / "a.yaml") for url in urls]
    assert files[1].spec == Spec(model_repo="acme/runs", model_subfolder="./run 2/final/")
    assert [file.submission_id for file in files] == ["acme-runs--first_v1", "acme-runs--run-2-final_v1"]
    plans = [plan(model_repo=url) for url in urls]
    assert plans[0].model.digest != plans[1].model.digest and plans[0].format == 5
    assert plan(plans[0], model_repo=urls[1]).model == plans[1].model
    for each, folder in zip(plans, ("first", "run 2/final"), strict=True):
        reference = CAUSAL.from_pretrained(nested, subfolder=folder)
        assert_same_logits(built(each.model, tmp_path / "the same destination"), reference)


def test_an_adapter_and_its_base_in_subfolders(nested, tmp_path):
    fields = {"model_repo": "acme/runs", "model_subfolder": "lora", "base_repo": "acme/runs"}
    first, second = (plan(**fields, base_subfolder=folder).model for folder in ("first", "run 2/final"))
    assert first.digest != second.digest
    assert_same_logits(built(first, tmp_path / "out"), trained(nested / "first", nested / "lora"))
    with pytest.raises(RefusedError, match=r"has a model only in first, lora, run 2/final\..*base_subfolder"):
        plan(**fields)


def test_a_model_that_is_in_a_subfolder_is_pointed_out(nested, base):
    for source in ("acme/runs", str(nested)):
        with pytest.raises(RefusedError, match=r"has one in first, lora, run 2/final\. Name .* with model_subfolder"):
            plan(model_repo=source)
    with pytest.raises(RefusedError, match="with reward_subfolder"):
        plan(model_repo=str(nested), model_subfolder="first", reward_repo="acme/runs")
    with pytest.raises(RefusedError, match=r"has no folder frist\. Models are in first"):
        plan(model_repo="acme/runs", model_subfolder="frist")


def test_a_private_repo_is_allowed_by_its_name_alone(hub, nested):
    hub.publish("acme/own", nested, private=True)
    fields = {"model_repo": "acme/own", "model_subfolder": "first", "token": TOKEN}
    assert plan(platform=Platform(limits={"private_repos": ["acme/own"]}), **fields).model.source == "acme/own//first"
    with pytest.raises(HiddenRepoError):
        plan(**fields)


@pytest.mark.parametrize("has_config", [True, False])
def test_a_folder_with_an_adapter_beside_whole_weights_is_what_transformers_loads(base, other, tmp_path, has_config):
    mixed = lora(shutil.copytree(other, tmp_path / "mixed"), base, named=base)
    if not has_config:
        (mixed / "config.json").unlink()
    planned = plan(model_repo=str(mixed))
    assert_same_logits(built(planned.model, tmp_path / "out"), CAUSAL.from_pretrained(mixed))
    assert "an adapter beside whole weights" in planned.findings.warnings[0]


@pytest.mark.parametrize("beside", ["*", "config.json"])
def test_on_the_hub_an_adapter_goes_onto_the_base_that_it_names(hub, base, other, tmp_path, beside):
    adapter = lora(tmp_path / "lora", base)
    mixed = shutil.copytree(adapter, tmp_path / "mixed")
    for path in other.glob(beside):
        shutil.copy(path, mixed)
    hub.publish("acme/base", base)
    hub.publish("acme/mixed", mixed)
    assert_same_logits(built(plan(model_repo="acme/mixed").model, tmp_path / "out"), trained(base, adapter))


@pytest.fixture
def packed(base, tmp_path):
    """A stand-in for a 4-bit repo: only its config says so."""
    folder = shutil.copytree(base, tmp_path / "packed")
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with edited_tensors(folder) as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"].bfloat16()
    return folder


@pytest.mark.parametrize(
    ("about", "revision"), [(QUANTIZED_FROM, "unsloth"), ({"cardData": {"base_model": "acme/base"}}, None)]
)
def test_a_qlora_is_merged_into_the_original_of_its_base(hub, base, packed, tmp_path, about, revision):
    commit = hub.publish("acme/base", base)
    hub.publish("acme/base-4bit", packed, **about)
    hub.publish("acme/lora", lora(tmp_path / "lora", base, "acme/base-4bit", revision=revision))
    planned = plan(model_repo="acme/lora")
    assert (planned.model.facts.base_repo, planned.model.facts.base_commit) == ("acme/base", commit)
    assert "acme/base-4bit is quantized, so it is merged into acme/base" in planned.findings.warnings[0]
    assert_same_logits(built(planned.model, tmp_path / "out"), trained(base, tmp_path / "lora"))


@pytest.mark.parametrize(
    ("about", "why"),
    [
        ({}, "no model card says"),
        ({"tags": ["base_model:finetune:acme/base"], "cardData": {"base_model": "acme/base"}}, "no model card says"),
        ({"cardData": {"base_model": ["acme/base", "acme/other"]}}, "no model card says"),
        ({"cardData": {"base_model": "/a/folder"}}, "no model card says"),
        ({"cardData": {"base_model": "acme/base-4bit"}}, "and so is acme/base-4bit"),
        (
            {"cardData": {"base_model": "acme/private"}},
            "acme/private is not on the Hub.* the original of acme/base-4bit",
        ),
        (QUANTIZED_FROM, r"has other weights \(model.norm.weight\)"),
    ],
)
def test_an_original_that_is_in_doubt_must_be_named(hub, base, packed, tmp_path, about, why):
    with edited_tensors(packed) as tensors:
        tensors["model.norm.weight"] *= 1.05
    hub.publish("acme/base", base)
    hub.publish("acme/private", base, private=True)
    hub.publish("acme/base-4bit", packed, **about)
    hub.publish("acme/lora", lora(tmp_path / "lora", base, "acme/base-4bit", revision="unsloth"))
    with pytest.raises(RefusedError, match=f"{why}.* with base_repo"):
        plan(model_repo="acme/lora", token=TOKEN)
    assert plan(model_repo="acme/lora", base_repo="acme/base").model.facts.base_repo == "acme/base"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"named": "acme/gone"}, "acme/gone is not on the Hub.* names it as its base"),
        ({"revision": "v9"}, "acme/base has no revision v9.* names it as its base"),
        ({"revision": "a b"}, "gives its base's revision as a b"),
        ({"named": ""}, "names no base"),
    ],
)
def test_a_base_that_cannot_be_found_is_traced_to_the_adapters_config(hub, base, tmp_path, written, message):
    hub.publish("acme/base", base)
    hub.publish("acme/lora", lora(tmp_path / "lora", base, **written))
    with pytest.raises(RefusedError, match=f"{message}.* with base_repo"):
        plan(model_repo="acme/lora")


def test_the_base_of_a_reward_model_is_pinned(hub, base, other, tmp_path):
    loader = transformers.AutoModelForSequenceClassification
    hub.publish("acme/judge", lora(tmp_path / "judge", base, "/trained/here", loader, "SEQ_CLS"))
    commit, fields = hub.publish("acme/base", base), {"model_repo": str(base), "reward_repo": "acme/judge"}
    with pytest.raises(RefusedError, match="with reward_base_repo"):
        plan(**fields)
    first = plan(**fields, reward_base_repo="acme/base")
    assert (first.reward.facts.base_commit, first.format) == (commit, 5)
    hub.publish("acme/base", other)
    assert plan(first, **fields, reward_base_repo="acme/base").reward == first.reward
    assert plan(**fields, reward_base_repo="acme/base").reward.digest != first.reward.digest
    assert "score.weight" in load_tensors(built(first.reward, tmp_path / "out"))


def test_a_fine_grained_token_without_the_permission_for_gated_repos(hub, base):
    hub.publish("meta/m", base, gated=True)
    with pytest.raises(GatedRepoError, match="fine-grained token in use may not read gated repos"):
        plan(model_repo="meta/m", token=NARROW_TOKEN)


def unreviewed(planned):
    document = planned.model_dump(mode="json")
    del document["model"]["facts"]["builder_version"]
    return SubmissionRecord.read(json.dumps({"plan": document})).plan


def test_facts_of_an_earlier_release_are_reviewed_once(hub, base):
    hub.publish("acme/m", base)
    old = unreviewed(plan(model_repo="acme/m"))
    forget_facts()
    hub.down = True
    offline = plan(old, model_repo="acme/m")
    assert offline.model == old.model and "could not be checked" in offline.findings.warnings[0]
    hub.heal()
    reviewed = plan(offline, model_repo="acme/m")
    assert (reviewed.revision, reviewed.findings.warnings) == (old.revision, ())
    hub.requests.clear()
    forget_facts()
    assert plan(reviewed, model_repo="acme/m") == reviewed and not hub.requests


def test_a_deployed_adapter_that_is_refused_today_is_not_deployed_again(hub, base, tmp_path):
    hub.publish("acme/base", base)
    hub.publish("acme/lora", lora(tmp_path / "lora", base), copy=False)
    old = unreviewed(plan(model_repo="acme/lora"))
    forget_facts()
    with edited_json(tmp_path / "lora" / SETTINGS) as settings:
        settings["target_modules"] = ["k_proj"]
    for attempt in (lambda: plan(old, model_repo="acme/lora"), Planner(Platform(), old).redeployment):
        with pytest.raises(RefusedError, match="built the model wrongly, and it cannot be rebuilt"):
            attempt()


def test_a_finished_artifact_of_an_earlier_release_is_kept_only_if_it_is_right(hub, base, tmp_path):
    commit, out = hub.publish("acme/m", base), tmp_path / "out"
    build("acme/m", str(out), revision=commit)
    with edited_json(out / MANIFEST) as manifest:
        del manifest["builder_version"]
    assert build("acme/m", str(out), revision=commit).how == "already finished"
    # That release built the same files from a repo that also holds an adapter.
    mixed = hub.publish("acme/mixed", lora(shutil.copytree(base, tmp_path / "mixed"), base, "acme/m"))
    with edited_json(out / MANIFEST) as manifest:
        manifest["commit"] = mixed
    assert build("acme/mixed", str(out), revision=mixed).how == "built"


def test_a_build_refuses_a_plan_for_another_merge_version(base, tmp_path):
    with pytest.raises(RefusedError, match="Use the same release"):
        build(str(base), str(tmp_path / "out"), merge_version=3)
