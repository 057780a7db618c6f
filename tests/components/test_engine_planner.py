"""Which submissions share an engine, which LoRAs are served unmerged, and what a cap allows."""

import json
import shutil

import pytest

from checks.preflight import EngineSizer, FitFinder, summary_lines
from components.planning.planner import Planner
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.errors import CapacityError
from submission.facts import ModelFacts
from submission.platform import Platform
from submission.spec import Spec
from targets.leases.engines import EngineRequest
from targets.shared_resources import admit
from tests.cluster.rig.bench import BASICS
from tests.quantize.lora import adapter
from tests.support.checkpoints import edited_json, tiny_checkpoint, tiny_classifier

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = tiny_checkpoint(folder / "base", max_position_embeddings=32_768)
    tiny_checkpoint(folder / "tuned", seed=1)
    tiny_classifier(folder / "reward")
    shutil.copytree(base, folder / "copy")
    for name, options in {"a": {}, "b": {"r": 32}, "c": {"r": 2}, "dora": {"use_dora": True}}.items():
        adapter(folder / name, base, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLIPWAY_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture
def plan(models):
    def make(model="base", name="m_v1", previous=None, platform=(), params=(), reward=None, **fields):
        params = {"reward_max_token_input": 64, **dict(params)}
        spec = Spec(
            model_repo=str(models / model),
            reward_repo=reward and str(models / reward),
            generation_params=params,
            **fields,
        )
        made = Planner(Platform(**dict(platform)), previous).plan(spec, name)
        stored = SubmissionRecord.read(json.dumps({"plan": made.model_dump(mode="json")})).plan
        assert (stored.revision, stored.engine) == (made.revision, made.engine)
        return stored

    return make


def test_only_the_weights_and_the_engines_settings_tell_engines_apart(plan):
    first = plan()
    same = [
        plan("copy", "other_v1"),
        plan(params={"temperature": 0.3, "best_of": 64, "stopping_words": ["x"], "max_input_tokens": 8192}),
        plan(params={"max_input_tokens": 16, "max_output_tokens": 512}),
        plan(formatter={"response_template": "{bot_name} says:"}),
        plan(platform={"serving": {"max_queue": 3}, "engines": {"dedicated": ["other*"]}, "capacity": {"gpus": 3}}),
        plan("a"),
        plan("b"),
    ]
    assert {(each.engine.name, each.weights.uri) for each in same} == {(first.engine.name, first.model.uri)}
    others = [
        plan("tuned"),
        plan("dora"),
        plan(profile="w8a8"),
        plan(reward="reward"),
        plan(platform={"serving": {"embedded": {"threads": 1}}}),
        plan(platform={"engines": {"dedicated": ["M-v*"]}}),
        plan(name="m_v2", platform={"engines": {"dedicated": ["M-v*"]}}),
        plan(params={"max_input_tokens": 9000}, platform={"limits": {"max_input_tokens": 9000}}),
    ]
    assert len({each.engine.name for each in (first, *others)}) == len(others) + 1
    assert others[5].model.uri == first.model.uri


def test_reward_windows_share_an_engine_too(plan):
    engines = {plan(reward="reward", params={"reward_max_token_input": n, "best_of": n}).engine for n in (8, 64)}
    assert len(engines) == 1


def test_a_stack_stays_on_its_engine_while_that_can_serve_it(plan):
    platform = {"limits": {"max_input_tokens": 9000}}
    long = plan(params={"max_input_tokens": 9000}, platform=platform)
    assert plan(previous=long, platform=platform).engine == long.engine != plan(platform=platform).engine
    assert plan(previous=plan(), params={"max_input_tokens": 9000}, platform=platform).engine == long.engine


@pytest.mark.parametrize(
    ("model", "platform", "said"),
    [
        ("a", {}, "LoRA: served unmerged"),
        ("dora", {}, "because it is a DoRA"),
        ("b", {"engines": {"max_adapter_rank": 16}}, "because its rank of 32 is above engines.max_adapter_rank (16)"),
        ("a", {"engines": {"max_adapter_rank": 0}}, "engines.max_adapter_rank (0)"),
        ("a", {"serving": {"engine": "vllm", "vllm": {"url": "http://127.0.0.1:1"}}}, "serving.vllm.url"),
    ],
)
def test_preflight_says_how_a_lora_is_served_and_why(plan, model, platform, said):
    made = plan(model, platform=platform)
    assert sum(said in line for line in summary_lines(made)) == 1
    assert bool(made.base) == made.model.unmerged == ("unmerged" in said)
    assert ("--unmerged" in made.model.build_arguments()) == made.model.unmerged


def test_a_merged_lora_is_not_rebuilt_when_it_could_be_unmerged(plan):
    merged = plan("b", platform={"engines": {"max_adapter_rank": 16}})
    assert plan("b", previous=merged, params={"top_k": 3}).model.uri == merged.model.uri
    assert plan("a", previous=merged).base


def test_an_engine_is_no_longer_than_vllm_allows(plan, models):
    with edited_json(shutil.copytree(models / "base", models / "capped") / "config.json") as config:
        config["seq_length"] = 4000
    assert plan("capped").engine.config.context == 4000


LLAMA_8B = ModelFacts(
    commit="",
    architecture="LlamaForCausalLM",
    parameters=8_030_000_000,
    source_bytes=16_060_000_000,
    artifact_bytes=9_080_000_000,
    context=131_072,
    **{"layers": 32, "hidden_size": 4096, "heads": 32, "kv_heads": 8, "head_size": 128, "vocabulary": 128_256},
)


@pytest.mark.parametrize(
    ("gib", "whole", "lora"),
    [
        (22, ("first", 8704, 64), ("first", 8704, 64)),
        (13.4, ("first", 4608, 64), ("first", 4608, 64)),
        (12, ("first", 4608, 0), ("large", 8704, 64)),
        (11.4, ("first", 1088, 0), ("large", 8704, 64)),
    ],
)
def test_room_for_others_never_costs_a_whole_model_a_larger_gpu(gib, whole, lora):
    classes = [{"name": "first", "gpu_memory_gib": gib}, {"name": "large", "gpu_memory_gib": 79}]
    finder = FitFinder(Spec(model_repo="acme/m"), Platform(**BASICS, serving_classes=classes), LLAMA_8B, None)
    assert finder.on_a_cluster().serving_class == "first"
    sizes = [EngineSizer(finder, adapter_bytes).choose("first") for adapter_bytes in (0, 2**26)]
    assert [(s.serving_class, s.config.context, s.config.sharing.max_adapter_rank) for s in sizes] == [whole, lora]


@pytest.mark.parametrize(("gib", "allowed"), [(40, 4096), (34, 1024), (32, 256)])
def test_a_class_with_little_memory_left_still_takes_some_adapters(gib, allowed):
    classes = [{"name": "cpu", "gpus": 0, "memory_gib": gib}]
    platform = Platform(**BASICS, serving_classes=classes, serving={"engine": "embedded"})
    finder = FitFinder(Spec(model_repo="acme/m"), platform, LLAMA_8B, None)
    whole, lora, large = (EngineSizer(finder, mib * 2**20).choose("cpu") for mib in (0, allowed // 4, allowed // 2))
    assert whole == lora and whole.config.sharing.adapter_memory_mib == allowed
    assert large is None


def admitted(known, made, previous=None):
    return admit(Site.for_stack(made.platform, made.submission_id, "backend"), made, previous, known)[0]


def test_the_cap_on_gpus_stops_only_a_new_engine(plan):
    known, platform = {}, {"capacity": {"gpus": 1}}
    first = plan(platform=platform)
    assert admitted(known, first) == "starts an engine: a process on this machine"
    assert admitted(dict(known), plan("tuned", platform=platform), first).startswith("starts")  # it frees its own
    assert admitted(known, plan("a", "a_v1", platform=platform)) == f"joins engine {first.engine.name}: no new GPU"
    assert admitted(known, plan(params={"top_k": 3}, platform=platform), first).startswith("stays on engine")
    for name in ("m_v1", "t_v1"):
        with pytest.raises(CapacityError, match=r"GPUs to 2, .* allows 1 \(capacity.gpus\)"):
            admitted(known, plan("tuned", name, platform=platform))
    assert list(known) == [first.engine.name]


def test_the_caps_on_adapters_count_each_adapter_once(plan):
    known, platform = {}, {"engines": {"max_adapters": 2}}
    for model, name in (("a", "a_v1"), ("a", "a_v2"), ("b", "b_v1"), ("base", "m_v1"), ("c", "b_v1")):
        admitted(known, plan(model, name, platform=platform))
    with pytest.raises(CapacityError, match=r"no room for the LoRA of b_v2: it takes 2 \(engines.max_adapters\)"):
        admitted(known, plan("b", "b_v2", platform=platform))
    request = EngineRequest.from_plan(Site.for_stack(Platform(), "b_v2", "backend"), plan("b", "b_v2"))
    request.holder.adapter_bytes = 4097 * 2**20
    with pytest.raises(CapacityError, match=r"4,096 MiB of them \(engines.adapter_memory_mib\)"):
        request.add_to({}, None, 0)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_vllm_on_a_cpu_gets_no_adapters_for_w8a8(plan, monkeypatch, has_gpu):
    """Its int8 kernel drops each layer's `weight`, on which vLLM's start with --enable-lora then fails."""
    monkeypatch.setattr("submission.platform.has_gpu_device", lambda: has_gpu)
    base, lora = (plan(model, platform={"serving": {"engine": "vllm"}}, profile="w8a8") for model in ("base", "a"))
    assert bool(base.engine.config.sharing.max_adapter_rank) == lora.model.unmerged == has_gpu
    assert has_gpu or "w8a8 weights on a CPU" in lora.findings.merge_reason
