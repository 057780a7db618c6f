"""Each GPU's memory, and the shapes that vLLM can split."""

from pathlib import Path

import pytest

from checks.preflight import check_submission, memory
from checks.preflight.memory import GIB
from checks.preflight.model_facts import read_model_facts
from serving.engines.vllm.arguments import GpuInfo, memory_arguments
from storage.source import open_source
from submission.errors import RefusedError, SlipwayError
from submission.facts import ShardedLayer
from submission.reading import read_platform
from submission.settings.engines import EngineConfig
from submission.settings.placement import DEFAULT_CLASSES, ServingClass
from submission.spec import Spec
from tests.checks.preflight.test_findings import cluster, llama, spec
from tests.support.checkpoints import tiny_checkpoint

EXAMPLES = Path(__file__).parents[3] / "examples" / "platforms"
W4A16 = Spec(model_repo="acme/m", profile="w4a16")


def cluster_with_gpus(*sizes, **settings):
    classes = [{"name": f"{gpus}x{gib}", "gpus": gpus, "gpu_memory_gib": gib} for gpus, gib in sizes]
    return cluster(serving_classes=classes, **settings)


def qwen_72b(artifact_gb, group):
    splits = [{"layer": "down_proj", "columns": 29568, "group": group}]
    splits += [{"layer": "o_proj", "columns": 8192, "group": group}]
    return llama(72.7, artifact_bytes=artifact_gb * 10**9, layers=80, heads=64, vocabulary=152064, splits=splits)


def read_facts(folder, architecture, profile, **config):
    return read_model_facts(
        open_source(str(tiny_checkpoint(folder, architecture, **config)), "main", None), profile, "model"
    )


def test_classes_have_the_memory_that_their_gpus_report():
    assert [each.gpu_memory_gib for each in DEFAULT_CLASSES] == [22, 44, 79, 79, 79]
    assert ServingClass(name="a").gpu_memory_gib == 22
    examples = [each for path in EXAMPLES.glob("*.yaml") for each in read_platform(path).serving_classes]
    assert {each.gpu_memory_gib for each in examples} == {22, 44}
    assert check_submission(spec(), cluster(), llama(18), None).serving_class == "medium"


def test_a_reward_model_counts_against_every_gpu():
    model, reward = llama(22, artifact_bytes=22_600_000_000), llama(8, parameters=7_500_000_000)
    assert check_submission(spec(), cluster_with_gpus((2, 22)), model, None).serving_class == "2x22"
    with pytest.raises(RefusedError, match=r"26\.9 GiB of memory on each of 2 GPUs .* offers 19\.8 GiB\. The reward"):
        check_submission(spec(), cluster_with_gpus((2, 22)), model, reward)
    # Their sum is far less than these four have together.
    with pytest.raises(RefusedError, match="on each of 4 GPUs"):
        check_submission(spec(), cluster_with_gpus((4, 22)), model, reward)
    assert check_submission(spec(), cluster_with_gpus((2, 22), (4, 22), (2, 44)), model, reward).serving_class == "2x44"


@pytest.mark.parametrize(("gpus", "gib", "billions"), [(1, 22, 8), (2, 22, 22), (4, 44, 70), (1, 79, 0.1)])
def test_preflight_accepts_just_what_the_predictors_share_leaves_room_for(gpus, gib, billions):
    platform, model, verdicts = cluster_with_gpus((gpus, gib)), llama(billions), set()
    (size,), serving = platform.serving_classes, platform.serving
    alone = memory.estimate(model, None, spec(), serving, gpus, False).total
    for reward in (llama(halves / 2) for halves in range(1, 80)):
        held = memory.estimate(model, reward, spec(), serving, gpus, False).total - alone
        try:
            words = memory_arguments(EngineConfig(serving=serving), GpuInfo(gpus, held / (gib * GIB)))
            loads = float(words[words.index("--gpu-memory-utilization") + 1]) * gib * GIB >= alone / gpus
        except SlipwayError:
            loads = False
        try:
            passes = check_submission(spec(), platform, model, reward).serving_class == size.name
        except RefusedError:
            passes = False
        assert passes == loads, reward.parameters
        verdicts.add(passes)
    assert verdicts == {True, False}


def test_the_reward_models_largest_batch_counts():
    reward = llama(1, hidden_size=2048)
    assert check_submission(spec(), cluster(), llama(), reward).serving_class == "small"
    assert (
        check_submission(spec(best_of=32, reward_max_token_input=4096), cluster(), llama(), reward).serving_class
        == "medium"
    )


def test_beside_a_server_elsewhere_the_reward_model_has_one_gpu_and_nothing_is_split():
    remote = cluster_with_gpus((3, 22), serving={"vllm": {"url": "http://127.0.0.1:8000"}})
    assert check_submission(spec(), remote, llama(70), llama(8)).serving_class == "3x22"
    with pytest.raises(RefusedError, match=r"offers 19\.8 GiB"):
        check_submission(spec(), remote, llama(70), llama(13))


def test_each_gpu_must_get_whole_groups():
    eks, model = read_platform(EXAMPLES / "eks.yaml"), qwen_72b(42, group=128)
    cause = r"29,568 columns of its down_proj cannot be split across 4 GPUs in whole groups of 128\. "
    with pytest.raises(RefusedError, match=rf"l40s-4 has the memory .* {cause}Choose the profile w8a16.* one GPU"):
        check_submission(W4A16, eks, model, None)
    assert check_submission(spec(), eks, qwen_72b(75, group=4), None).serving_class == "l40s-4"
    assert check_submission(W4A16, cluster(), model, None).serving_class == "large"


def test_a_class_that_cannot_split_it_is_passed_over():
    model = llama(30, splits=[{"layer": "down_proj", "columns": 14336, "group": 128}], heads=48, kv_heads=12)
    assert check_submission(W4A16, cluster_with_gpus((3, 22), (4, 22)), model, None).serving_class == "4x22"


@pytest.mark.parametrize(
    ("gpus", "shape", "cause"),
    [
        (4, {"heads": 28, "kv_heads": 7}, r"28 attention heads \(7 for keys\)"),
        (3, {"heads": 9, "kv_heads": 3, "vocabulary": 32001}, None),
        (3, {"heads": 9, "kv_heads": 3, "vocabulary": 32000}, "vocabulary, which vLLM pads to 32,000 tokens"),
        (16, {}, None),
        (4, {"splits": [{"layer": "down_proj", "columns": 1002}]}, r"1,002 columns .* 4 GPUs\. Ask .* with 2 GPUs"),
        (4, {"architecture": "Qwen3MoeForCausalLM", "experts": 2}, "its 2 experts cannot be split"),
        (4, {"architecture": "MixtralForCausalLM", "experts": 2}, None),
        (8, {"experts": 128, "splits": [{"layer": "down_proj", "columns": 1536, "group": 128}]}, "groups of 128"),
        (1, {"experts": 4, "hidden_size": 576}, "multiple of 128 under w8a16, and it has 576. Choose the profile fp8"),
    ],
)
def test_what_else_vllm_demands_of_a_shape(gpus, shape, cause):
    if cause is None:
        assert check_submission(spec(), cluster_with_gpus((gpus, 22)), llama(**shape), None).serving_class
    else:
        with pytest.raises(RefusedError, match=cause):
            check_submission(spec(), cluster_with_gpus((gpus, 22)), llama(**shape), None)


def test_a_layout_of_the_operators_own_is_not_judged():
    arguments = ["--tensor_parallel_size=1", "-pp", "4"]
    platform = cluster_with_gpus((4, 44), serving={"vllm": {"arguments": arguments}})
    assert check_submission(W4A16, platform, qwen_72b(42, group=128), None).serving_class == "4x44"


@pytest.mark.parametrize(
    ("architecture", "profile", "experts", "splits"),
    [
        ("qwen2", "w4a16", 0, [("down_proj", 128, 64), ("o_proj", 64, 64)]),
        ("phi3", "w8a16", 0, [("down_proj", 128, 4), ("o_proj", 64, 4)]),
        ("mixtral", "w8a8", 4, [("o_proj", 64, 1), ("w2", 128, 4)]),
        ("qwen3-moe", "fp8", 4, [("down_proj", 64, 1), ("o_proj", 64, 1)]),
        ("gpt2", "w4a16", 0, [("c_proj", 64, 1), ("c_proj", 256, 1)]),
    ],
)
def test_the_facts_have_the_columns_and_groups_of_the_artifact(tmp_path, architecture, profile, experts, splits):
    facts = read_facts(tmp_path, architecture, profile)
    assert facts.splits == tuple(
        ShardedLayer(layer=layer, columns=columns, group=group) for layer, columns, group in splits
    )
    assert (facts.experts, facts.hidden_size) == (experts, 64)


def test_a_checkpoint_whose_o_proj_is_one_group_is_refused_on_two_gpus(tmp_path):
    with pytest.raises(RefusedError, match="64 columns of its o_proj cannot be split across 2 GPUs in whole groups"):
        check_submission(W4A16, cluster_with_gpus((2, 22)), read_facts(tmp_path, "llama", "w4a16"), None)
