"""Both decoders of the embedded engine, against stock transformers on the same artifact."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.embedded.factory import open_decoder
from serving.engines.embedded.llama_shape import LlamaShape
from submission.settings.serving import EmbeddedSettings
from tests.serving.predictors import needs_kernels
from tests.support.checkpoints import ARCHITECTURES, VOCABULARY, tiny_checkpoint
from tests.support.reference import CONTEXT, IDS, assert_agrees, stock

pytestmark = pytest.mark.heavy

NATIVE = ["llama", "mistral", "mistral-nemo", "qwen2", "qwen3"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(params=[pytest.param(True, id="native", marks=needs_kernels), pytest.param(False, id="torch")])
def kernels(request):
    return request.param


def decoder_of(folder, kernels):
    decoder = open_decoder(
        EmbeddedSettings(kernels=kernels, threads=2 if kernels else 1), ArtifactCheckpoint(folder), CONTEXT
    )
    assert ("native" in decoder.description) == kernels
    return decoder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_torch_runs_every_architecture(artifact, architecture):
    folder = artifact(architecture, "none")
    assert_agrees(decoder_of(folder, False), stock(folder))


@pytest.mark.parametrize("profile", ["w8a16", "w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_profile_of_every_architecture_is_close_to_the_original(artifact, architecture, profile):
    def logits(folder):
        decoder = open_decoder(EmbeddedSettings(threads=1), ArtifactCheckpoint(folder), CONTEXT)
        return decoder.prefill(decoder.new_cache(None, 0, len(IDS)), 0, IDS, "all").ravel()

    likeness = np.corrcoef(logits(artifact(architecture, profile)), logits(artifact(architecture, "none")))[0, 1]
    assert likeness > {"w4a16": 0.85, "fp8": 0.97}.get(profile, 0.99)


@pytest.mark.parametrize("profile", ["w8a16", "w8a8", "fp8", "w4a16"])
def test_every_profile(artifact, kernels, profile):
    folder = artifact("llama", profile)
    assert_agrees(decoder_of(folder, kernels), stock(folder))


@needs_kernels
@pytest.mark.parametrize("architecture", NATIVE)
def test_the_kernels_run_llamas_relatives(artifact, architecture):
    folder = artifact(architecture)
    assert_agrees(decoder_of(folder, True), stock(folder))


@needs_kernels
@pytest.mark.parametrize(
    "config",
    [
        {"dtype": "float16"},
        {"dtype": "float32"},
        {"tie_word_embeddings": True, "vocab_size": VOCABULARY + 3},
        {"num_key_value_heads": 4, "intermediate_size": 592},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.01},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    ],
    ids=lambda config: "-".join(config),
)
def test_the_kernels_follow_the_config(artifact, config):
    folder = artifact("llama", "none", **config)
    assert_agrees(decoder_of(folder, True), stock(folder))


@needs_kernels
@pytest.mark.parametrize(
    ("architecture", "config"), [("qwen2", {}), ("qwen3", {}), ("llama", {"attention_bias": True, "mlp_bias": True})]
)
def test_the_kernels_apply_biases_and_norms(tmp_path, architecture, config):
    """A new model's biases are all 0 and its norms all 1, which would hide their absence."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path, architecture, **config))
    torch.manual_seed(0)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.3 * torch.randn_like(vector)
    model.save_pretrained(tmp_path / "varied")
    assert_agrees(decoder_of(tmp_path / "varied", True), stock(tmp_path / "varied"))


@needs_kernels
def test_the_kernels_read_a_config_of_transformers_4(artifact, tmp_path):
    folder = shutil.copytree(artifact("llama", "none"), tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 777, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_agrees(decoder_of(folder, True), stock(folder))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("mistral", {"sliding_window": 16}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
        ("gemma2", {"sliding_window": 16, "attn_logit_softcapping": 0.5}),
        ("gemma3", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}),
        ("phi3", {"sliding_window": 16}),
        ("mixtral", {"sliding_window": 16}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 8}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_what_the_kernels_lack_goes_to_torch(artifact, architecture, config):
    folder = artifact(architecture, "none", **config)
    assert LlamaShape.from_config(ArtifactCheckpoint(folder).config, CONTEXT) is None
    assert_agrees(decoder_of(folder, False), stock(folder))


def test_without_the_kernels_it_uses_torch(artifact, monkeypatch):
    monkeypatch.delattr("serving._kernels", raising=False)
    monkeypatch.setitem(sys.modules, "serving._kernels", None)
    assert "torch" in open_decoder(EmbeddedSettings(threads=1), ArtifactCheckpoint(artifact()), CONTEXT).description


@needs_kernels
def test_a_reused_prefix_changes_no_bit(artifact):
    decoder = decoder_of(artifact(), True)
    whole = decoder.new_cache(None, 0, len(IDS))
    expected = decoder.prefill(whole, 0, IDS, "last")
    for kept in (1, 16, 33, len(IDS) - 1):
        assert np.array_equal(
            decoder.prefill(decoder.new_cache(whole, kept, len(IDS)), kept, IDS[kept:], "last"), expected
        )


@pytest.mark.parametrize("stray", [{"sliding_window": 16}, {"attention_chunk_size": 16}])
def test_a_key_of_another_family_changes_nothing(artifact, stray):
    folder = artifact("llama", "none", **stray)
    for kernels in (True, False):
        decoder = open_decoder(EmbeddedSettings(kernels=kernels, threads=1), ArtifactCheckpoint(folder), CONTEXT)
        assert_agrees(decoder, stock(artifact("llama", "none")))


@pytest.mark.parametrize("trained_for", [30, 75, 150, 4096])
def test_longrope_follows_the_length_of_each_sequence(artifact, trained_for):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + 4 * n for n in range(8)]}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": trained_for}
    folder = artifact("phi3", "none", rope_parameters=rope, **lengths)
    decoder, expected = decoder_of(folder, False), stock(folder)
    memory = decoder.new_cache(None, 0, len(IDS))
    decoder.prefill(memory, 0, IDS[:20], "none")
    np.testing.assert_allclose(decoder.prefill(memory, 20, IDS[20:], "last"), expected(IDS)[-1:], atol=3e-3)
    step = decoder.start_decoding(memory, len(IDS), 1, 10)
    for count in range(1, 11):
        np.testing.assert_allclose(step([0], [IDS[count - 1]]), expected(IDS + IDS[:count])[-1:], atol=3e-3)


@pytest.mark.parametrize("switch", ["output_router_logits", "output_hidden_states"])
def test_a_switch_left_on_after_training_changes_nothing(artifact, switch):
    assert_agrees(decoder_of(artifact("mixtral", "none", **{switch: True}), False), stock(artifact("mixtral", "none")))
