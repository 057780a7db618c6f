"""Compares the families that only transformers describes with transformers' own results."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from quantize.architectures.config import ModelConfig
from quantize.architectures.families import DECODERS, SLIDING_WINDOW
from quantize.architectures.table import from_table
from quantize.architectures.vllm import architectures
from quantize.introspection import client
from submission.errors import RefusedError
from tests.support.checkpoints import load_tensors, save_tokenizer
from tests.support.families import tiny_config, tiny_family, tiny_model, vllm_families
from tests.support.reference import IDS, assert_agrees, decoder_for, distance, served, stock

pytestmark = pytest.mark.heavy

# One of each design: biases and parallel blocks, sliding windows, experts, recurrent layers, latent attention, ALiBi.
VARIED = ["phi", "cohere2", "gemma4_text", "glm4_moe", "llama4_text", "qwen3_5_text", "jamba", "deepseek_v3", "bloom"]
# transformers 5.27 loses a tensor of the first four that is saved in parts, whenever any other is quantized. Of the
# others it tries to initialize a weight that is packed.
STOCK_CANNOT_LOAD = (
    "bailing_hybrid",
    "hrm_text",
    "kimi_linear",
    "olmo_hybrid",
    "falcon",
    "gpt_bigcode",
    "mamba2",
    "nanochat",
)
OTHERS = [pytest.param(family, marks=pytest.mark.slow) for family in vllm_families() if family not in VARIED]


@pytest.mark.parametrize("family", VARIED + OTHERS)
def test_a_family_is_quantized_and_served_as_transformers_computes_it(tmp_path, accepted, family):
    original = stock(source := tiny_family(tmp_path, family))
    assert_agrees(decoder_for(accepted(source, "none")[1]), original)
    facts, artifact = accepted(source, "w8a16")
    assert facts.architecture in architectures()
    assert facts.unquantized_parameters < facts.parameters or family in ("gpt2", "mamba", "falcon_mamba")
    assert distance(served(artifact), original(IDS)) < 0.15
    if family not in STOCK_CANNOT_LOAD:
        assert distance(served(artifact), stock(artifact)(IDS)) < 0.02


@pytest.mark.parametrize("profile", ["w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("family", ["glm4", "qwen2_moe", "llama4_text"])
def test_the_other_profiles_load_in_transformers(tmp_path, accepted, family, profile):
    facts, artifact = accepted(tiny_family(tmp_path, family), profile)
    assert facts.unquantized_parameters < 0.2 * facts.parameters
    assert distance(served(artifact), stock(artifact)(IDS)) < 0.02


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "phimoe", "qwen3_5_moe_text", "nemotron_h"])
def test_experts_may_be_stored_fused(tmp_path, same_as, family):
    fused = tiny_family(tmp_path / "fused", family, as_running=True)
    assert any(tensor.dim() == 3 for name, tensor in load_tensors(fused).items() if "experts" in name)
    same_as(fused, tiny_family(tmp_path / "apart", family))


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "mistral3": ("mistral", VISION | {"model_type": "pixtral", "head_dim": 16}),
    "gemma3": ("gemma3_text", VISION),
    "gemma4": ("gemma4_text", VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "qwen3_5": ("qwen3_5_text", {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}),
    "llama4": ("llama4_text", VISION | {"projector_input_dim": 32, "projector_output_dim": 32}),
    "llava": ("llama", VISION | {"model_type": "clip_vision_model"}),
}


def wrapper(folder, family, tied=False, as_running=False):
    inner, vision = WRAPPERS[family]
    text = tiny_config(inner, tie_word_embeddings=tied).to_dict()
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    model = tiny_model(config, auto_class=transformers.AutoModelForImageTextToText)
    model.save_pretrained(folder, save_original_format=not as_running)
    save_tokenizer(folder)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return whole(torch.tensor([IDS])).logits[0].detach().numpy()


@pytest.mark.parametrize(("tied", "as_running"), [(False, False), (True, True)])
@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_gives_its_language_model(tmp_path, accepted, family, tied, as_running):
    expected = wrapper(tmp_path, family, tied, as_running)
    facts, artifact = accepted(tmp_path, "none")
    assert facts.notes == ("Only its language model is served; the vision tower is left out.",)
    assert not [name for name in load_tensors(artifact) if "vis" in name or "project" in name.split(".")[0]]
    np.testing.assert_allclose(served(artifact), expected, atol=3e-3)
    assert distance(stock(accepted(tmp_path)[1])(IDS), expected) < 0.1


@pytest.mark.parametrize("role", ["model", "reward"])
@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 48},
        {"tie_word_embeddings": False, "num_key_value_heads": 1, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ],
    ids=["defaults", "biases", "uneven"],
)
def test_the_table_says_what_transformers_does(family, role, settings):
    head = "ForSequenceClassification" if role == "reward" else "ForCausalLM"
    small = {"num_hidden_layers": 4} | ({"num_experts": 8} if family == "qwen3_moe" else {})
    config = ModelConfig("test", {"model_type": family, "architectures": [f"A{head}"], **small, **settings}, role)
    ours, theirs = from_table(config), config.introspected

    def slots(architecture):
        return {replace(slot, optional=False, linear=slot.linear and role == "model") for slot in architecture.slots}

    assert slots(ours) == slots(theirs)
    assert (ours.prefix, ours.embedding, ours.tied) == (theirs.prefix, theirs.embedding, theirs.tied)
    assert config.architecture == theirs.document["architectures"][0]
    assert config.context == theirs.sizes["max_position_embeddings"]
    assert (family in SLIDING_WINDOW) == hasattr(transformers.CONFIG_MAPPING[family], "sliding_window")


def test_transformers_is_asked_in_another_process_and_only_once(tmp_path, monkeypatch, ask_in_a_child):
    asked = []
    monkeypatch.setenv("SLIPWAY_CACHE", str(tmp_path))
    monkeypatch.setattr(client, "run_in_worker", lambda *job: asked.append(job) or ask_in_a_child(*job))
    document = json.loads(tiny_config("qwen3_5_text").to_json_string())
    first, second = (ModelConfig(label, document, "model").introspected for label in ("one", "another"))
    assert first == second and len(asked) == 1
    # Three layers of linear attention keep a state, and the fourth keeps keys and values for 4 heads of 32.
    assert [(each.layers, each.per_token, bool(each.state)) for each in first.cache] == [(3, 0, True), (1, 256, False)]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"model_type": "novel"}, "model_type novel, an architecture that transformers .* does not know"),
        ({"model_type": "t5"}, "cannot be served as a chat model"),
        ({"model_type": "bert"}, "cannot be served as a chat model"),
        ({"model_type": "olmo3", "num_hidden_layers": 10**9}, "at most 1,024 can be served"),
        ({"model_type": "olmoe", "num_hidden_layers": 1000, "num_experts": 1000}, "more than 40,000 experts"),
        ({"model_type": "olmo3", "rms_norm_eps": "1e-5"}, "cannot read config.json .*rms_norm_eps"),
        ({"model_type": "olmo3", "rms_norm_eps": -1.0}, "gives rms_norm_eps as -1.0"),
        ({"model_type": "olmo3", "hidden_act": "swiglu"}, "cannot make a Olmo3ForCausalLM .*swiglu"),
        ({"model_type": "olmo3", "num_hidden_layers": 2, "num_key_value_heads": 5}, "cannot run"),
    ],
)
def test_a_config_that_transformers_cannot_run_is_refused(document, message):
    with pytest.raises(RefusedError, match=message):
        ModelConfig("test", document, "model")
