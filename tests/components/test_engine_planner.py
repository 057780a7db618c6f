"""Which submissions share an engine, which LoRAs are served unmerged, and what a cap allows."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from checks.preflight import EngineSizer, FitFinder, local_gpus, summary_lines
from components.planning.planner import Planner
from stack_state.records import SubmissionRecord
from stack_state.site import Site
from submission.errors import CapacityError, RefusedError
from submission.facts import CacheLayers, ModelFacts
from submission.platform import Platform
from submission.spec import Spec
from targets.leases.engines import EngineRequest
from targets.shared_resources import admit
from tests.cluster.rig.bench import BASICS
from tests.quantize.lora import adapter
from tests.support.checkpoints import edited_json, fine_tune, tiny_checkpoint, tiny_classifier
from tests.support.gpus import stand_in_gpus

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


ON_VLLM = {"serving": {"engine": "vllm"}}


@pytest.mark.parametrize(
    ("changes", "cap"),
    [
        ({"max_sequence_length": 512}, 512),
        ({"seq_length": 512}, 512),
        ({"model_max_length": 512}, 512),
        ({"seq_length": 256, "model_max_length": 768}, 768),
        ({"seq_length": 256, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, 512),
    ],
)
def test_a_window_beyond_vllms_cap_is_refused_where_vllm_would_serve(plan, models, tmp_path, changes, cap):
    with edited_json(shutil.copytree(models / "base", tmp_path / "capped") / "config.json") as config:
        config |= changes
    with pytest.raises(RefusedError, match=f"context of {cap} tokens .as vLLM reads it.* to {cap - 64} or less"):
        plan(tmp_path / "capped", platform=ON_VLLM)
    assert (
        plan(tmp_path / "capped", platform=ON_VLLM, params={"max_input_tokens": cap - 64}).engine.config.context == cap
    )
    assert plan(tmp_path / "capped").engine.config.context >= 1088


def test_fine_tunes_share_a_pool_unless_vllm_would_read_something_else(plan, models, tmp_path):
    def changed(name, file="config.json", **changes):
        with edited_json(fine_tune(models / "base", tmp_path / name) / file) as document:
            document |= changes
        return tmp_path / name

    first = plan(platform=ON_VLLM)
    assert re.fullmatch(r"llama-\d+m-w8a16", first.shape_name) and f"Shape: {first.shape_name}" in summary_lines(first)
    saved_otherwise = changed(
        "saved", _name_or_path="run-7", transformers_version="4.40.0", use_cache=False, eos_token_id=[1, 2]
    )
    for same in (saved_otherwise, changed("template", "tokenizer_config.json", chat_template="{{ messages }}")):
        other = plan(same, platform=ON_VLLM, formatter={"response_template": "Bot:"})
        assert other.engine.name != first.engine.name
        assert (other.pool_key, other.compile_cache_uri) == (first.pool_key, first.compile_cache_uri)
    others = [
        plan(changed("eps", rms_norm_eps=0.01), platform=ON_VLLM),
        plan(changed("unknown", some_new_key=1), platform=ON_VLLM),
        plan(platform=ON_VLLM, profile="fp8"),
        plan(platform=ON_VLLM, reward="reward"),
        plan(platform={"serving": {"engine": "vllm", "vllm": {"concurrency": 2}}}),
    ]
    assert len({each.pool_key for each in (first, *others)}) == len(others) + 1


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Gives this machine stand-in GPUs, and torch a build for them."""

    def install(*cards):
        monkeypatch.setenv("PATH", stand_in_gpus(tmp_path, *cards)["PATH"])
        local_gpus._gpus.cache_clear()

    monkeypatch.setattr(local_gpus, "metadata", SimpleNamespace(version=lambda _: "2.13.0"))
    yield install
    local_gpus._gpus.cache_clear()


def test_vllm_is_the_default_beside_a_gpu_for_stacks_that_it_can_serve(plan, gpus):
    installed = {"serving": {"vllm": {"python": "/opt/vllm/bin/python"}}}
    earlier = plan(platform=installed)
    gpus(("L4", 22))
    first = plan(platform=installed)
    plans = [
        first,
        plan(platform=installed, previous=first),
        plan(),
        plan(platform=installed, previous=earlier),
        plan(platform=installed, params={"temperature": 2.5}),
        plan(platform={"serving": installed["serving"] | {"engine": "embedded"}}),
    ]
    assert [each.platform.serving.engine for each in plans] == ["vllm"] * 2 + ["embedded"] * 4
    assert plans[1].revision == first.revision and plans[3].revision == earlier.revision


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
    assert finder.find().serving_class == "first"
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


def local_need(model=LLAMA_8B):
    finder = FitFinder(Spec(model_repo="acme/m"), Platform(**ON_VLLM), model, None)
    if (fit := finder.find()).problem:
        raise RefusedError(fit.problem)
    sizer = EngineSizer(finder, 0)
    return sizer.gpu_need(sizer.choose(fit.serving_class))


def test_a_local_engine_is_judged_by_the_gpus_and_asks_for_what_it_needs(gpus):
    gpus(("H100", 79))
    need = local_need()
    # Llama 3 8B keeps 128 KiB for each token.
    assert (need.count, need.wanted_cache) == (1, 32 * (2048 + 8 * 80) * 2**17)
    assert 10 * 2**30 < need.fixed < 12 * 2**30 and 8704 * 2**17 < need.least_cache < 9000 * 2**17
    gpus(("L40S", 44))
    assert (need := local_need()).fixed + need.wanted_cache <= 0.45 * 44 * 2**30, "its update must fit beside it"
    gpus(("RTX 3070", 8), ("RTX 3070", 8))
    assert local_need().count == 2
    gpus(("RTX 3070", 8))
    with pytest.raises(RefusedError, match=r"this machine's 1 × RTX 3070 offers 7\.2 GiB.* w4a16"):
        local_need()


@pytest.mark.parametrize(("gib", "sequences"), [(79, 256), (44, 128), (22, 32), (12, 2)])
def test_a_recurrent_model_runs_no_more_sequences_than_it_has_states_for(gib, sequences):
    """The layers are Nemotron-H 8B's."""
    cache = (CacheLayers(layers=24, state=128 * 64 * 128 + 10_240 * 4), CacheLayers(layers=4, per_token=2048))
    model = LLAMA_8B.model_copy(update={"cache": cache, "architecture": "NemotronHForCausalLM"})
    platform = Platform(**BASICS, serving_classes=[{"name": "one", "gpu_memory_gib": gib}])
    size = EngineSizer(FitFinder(Spec(model_repo="acme/m"), platform, model, None), 0).choose("one")
    assert size.config.max_sequences == sequences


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
