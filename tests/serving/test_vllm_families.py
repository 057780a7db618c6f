"""A tiny artifact of each family in real vLLM's CPU build, held to what transformers makes of its source."""

import json
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from checks.preflight import inspect_model, resolve_commit
from checks.preflight.memory import recurrent_block_bytes
from quantize.architectures.vllm import overrides
from quantize.build import build
from submission.platform import Limits
from tests.quantize.test_families import wrapper
from tests.quantize.test_prequantized import with_dense_sparsity
from tests.serving.predictors import REAL_VLLM, ROOT
from tests.support.checkpoints import edited_json
from tests.support.families import tiny_family, vllm_families, with_plain_experts
from tests.support.reference import IDS, stock

pytestmark = pytest.mark.vllm

UNTRIED = {
    "it has no kernel": "deepseek_v32 deepseek_v4 falcon_mamba glm_moe_dsa hy_v4 jamba kimi_linear laguna "
    "longcat_flash mamba minimax_m2 nemotron_h olmo_hybrid qwen4_exp_text",
    "it takes only the makers' own config or tokenizer": "dbrx inkling_text",
    "it loads, and computes something else, for a cause that is not known": "axk1",
}
REFUSED = ("exaone", "internlm3", "iquestcoder", "mimo_v2_flash", "param2moe", "sarvam_mla", "sarvam_moe")
FAMILIES = [each for each in vllm_families() if each not in (*REFUSED, *" ".join(UNTRIED.values()).split())]
# Its kernels are compiled for the sizes of the real models. Of an LFM2 it turns only the first head.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
_GATED = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES = {
    # With random weights, rounding alone would make the first choose other experts, and the second attend elsewhere.
    "flex_olmo": {"num_experts_per_tok": 8},
    "gemma4_unified_text": {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), _LATENT),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _GATED),
    **dict.fromkeys(("lfm2", "lfm2_moe"), {"num_attention_heads": 1, "num_key_value_heads": 1}),  # noqa: RUF024
}


@pytest.fixture(scope="module")
def real_vllm():
    command = [REAL_VLLM, ROOT / "tests/serving/vllm_logprobs.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(folder, **options):
            print(json.dumps({"folder": str(folder), "ids": IDS, "options": options}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def agreement(folder, logits):
            """The correlation of the tokens' log-probabilities, or the error."""
            config = json.loads((folder / "config.json").read_text())
            options = {"hf_overrides": overrides(config)} | (
                {"dtype": "bfloat16"} if _GATED.keys() <= config.keys() else {}
            )
            outcome = ask(folder, **options)
            expected = torch.tensor(logits).log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
            return outcome.get("error") or float(np.corrcoef(outcome["logprobs"], expected)[0, 1])

        agreement.ask = ask
        yield agreement


def agrees(outcome):
    """Rounding costs these random models up to 0.03; a tensor that is lost or misread costs 0.1 or more."""
    return isinstance(outcome, float) and outcome > 0.96


def artifact_of(source):
    quantized, plain = source.with_name("quantized"), source.with_name("plain")
    build(str(source), str(quantized), "w8a8")
    build(str(source), str(plain), "none")
    for path in with_plain_experts(quantized, plain).glob("*.safetensors"):
        save_file(with_seven_bits(load_file(path)), path)
    return quantized


def with_seven_bits(tensors):
    """On a processor without VNNI, its int8 kernel overflows where two large weights are neighbours."""
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
        tensors[name] = (tensors[name] / 2).round().to(torch.int8)
        tensors[f"{name}_scale"] = tensors[f"{name}_scale"] * 2
    return {name: tensor.clone() for name, tensor in tensors.items()}


def facts_of(source):
    options = {"role": "model", "limits": Limits(), "token": None, "cache": source.with_name("cache")}
    return inspect_model(str(source), resolve_commit(str(source), "main", None), profile="w8a8", **options)


def obstacle(source):
    return facts_of(source).vllm_obstacle


def tiny(tmp_path, family, **changes):
    return tiny_family(tmp_path / "source", family, **{"initializer_range": 0.02} | SIZES.get(family, {}) | changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_loads_and_computes_what_transformers_does(tmp_path, real_vllm, family):
    assert obstacle(source := tiny(tmp_path, family)) is None
    assert agrees(outcome := real_vllm(artifact_of(source), stock(source)(IDS))), outcome


@pytest.mark.parametrize("family", ["mistral3", "gemma3", "gemma4", "llava"])
def test_so_does_the_language_model_of_a_multimodal_one(tmp_path, real_vllm, family):
    expected = wrapper(source := tmp_path / "source", family, tied=True)
    assert agrees(outcome := real_vllm(artifact_of(source), expected)), outcome


def test_a_leftover_sliding_window_is_not_obeyed(tmp_path, real_vllm):
    with edited_json((source := tiny_family(tmp_path, "llama")) / "config.json") as config:
        config["sliding_window"] = 8
    assert real_vllm(source, stock(source)(IDS)) > 0.999


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in REFUSED),
        *((family, {"tie_word_embeddings": False}) for family in ("biogpt", "cohere2", "gemma2")),
        *((family, {"tie_word_embeddings": True}) for family in ("glm4_moe", "olmoe")),
        ("qwen2", {"head_dim": 64}),
    ],
)
def test_what_preflight_refuses_does_fail(tmp_path, real_vllm, family, changes):
    assert obstacle(source := tiny(tmp_path, family, **changes))
    assert not agrees(real_vllm(artifact_of(source), stock(source)(IDS)))


@pytest.mark.parametrize(
    "changes",
    [
        {"max_sequence_length": 200},
        {"seq_length": 200},
        {"model_max_length": 200},
        {"seq_length": 100, "model_max_length": 200},
        {"seq_length": 100, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ],
)
def test_the_cap_on_a_context_is_vllms(tmp_path, real_vllm, changes):
    with edited_json((source := tiny(tmp_path, "llama", max_position_embeddings=1024)) / "config.json") as config:
        config |= changes
    cap = facts_of(source).stated_context
    assert "logprobs" in real_vllm.ask(source, max_model_len=cap)
    assert "greater than the derived max_model_len" in real_vllm.ask(source, max_model_len=cap + 1)["error"]


def test_a_dense_sparsity_config_stops_vllm_and_not_its_artifact(tmp_path, real_vllm):
    build(str(source := with_dense_sparsity(tmp_path / "source")), str(tmp_path / "artifact"), "w8a8")
    assert "Sparsity support has been removed" in real_vllm.ask(source)["error"]
    assert "logprobs" in real_vllm.ask(tmp_path / "artifact")


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text", "lfm2", "falcon_h1"])
def test_vllm_has_as_many_blocks_of_state_as_preflight_counts_on(tmp_path, real_vllm, family):
    source = tiny(tmp_path, family)
    dtype = "bfloat16" if family.startswith("qwen") else "float32"
    outcome = real_vllm.ask(source, dtype=dtype, kv_cache_memory_bytes=2**28, enable_prefix_caching=True)
    assert outcome.get("blocks", 0) >= 2**28 // recurrent_block_bytes(facts_of(source)) > 0, outcome
