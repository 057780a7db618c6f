"""Unmerged adapters: which LoRAs have that form, and that PEFT and each decoder compute the trained model from it."""

import json

import numpy as np
import pytest
import transformers

from checks.preflight.model_facts import read_model_facts
from quantize.adapters.source import open_model
from quantize.architectures.families import UNMERGED_LORA
from quantize.build import build
from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.embedded.batch_decoder import BatchDecoder
from serving.engines.embedded.factory import open_decoder
from serving.engines.lora import linear_shapes, parse_lora
from storage.manifest import MANIFEST
from submission.errors import RefusedError
from submission.settings.serving import EmbeddedSettings, TokenizerChanges
from tests.quantize.lora import SETTINGS, WEIGHTS, adapter, edited_weights, loaded_by_peft, logits, train
from tests.serving.engines import unmerged
from tests.support.checkpoints import edited_json, tiny_checkpoint
from tests.support.families import tiny_family
from tests.support.reference import IDS

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base") / "base", dtype="float32")


def facts_of(folder):
    return read_model_facts(open_model(str(folder), "main", None), "w8a16", "model")


def decoded_logits(decoder):
    """Prefills half of the tokens and decodes the rest, as a reply does."""
    half, cache = len(IDS) // 2, decoder.new_cache(None, 0, len(IDS))
    rows = list(decoder.prefill(cache, 0, IDS[:half], "all"))
    step = decoder.start_decoding(cache, half, 1, len(IDS) - half)
    return np.array(rows + [step([0], [token])[0] for token in IDS[half:]])


def assert_every_decoder_agrees(folder, base, trained, profile="none", tolerance=3e-3):
    build(str(base), str(built := folder.with_name("base-artifact")), profile)
    checkpoint = ArtifactCheckpoint(built)
    weights = parse_lora((unmerged(folder) / WEIGHTS).read_bytes(), linear_shapes(checkpoint.config), 64)
    decoders = [
        open_decoder(EmbeddedSettings(kernels=kernels, threads=1), checkpoint, 256) for kernels in (True, False)
    ]
    for decoder in (*decoders, BatchDecoder(checkpoint, 1)):
        before = decoded_logits(decoder)
        np.testing.assert_allclose(decoded_logits(decoder.with_adapter(weights)), logits(trained), atol=tolerance)
        np.testing.assert_array_equal(decoded_logits(decoder), before)
        assert np.abs(before - logits(trained)).max() > 3 * tolerance


@pytest.mark.parametrize("family", UNMERGED_LORA)
def test_each_family_gives_pefts_logits(tmp_path, family):
    base = tiny_family(tmp_path / "base", family)
    transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32").save_pretrained(base)
    assert_every_decoder_agrees(folder := tmp_path / "lora", base, train(folder, base))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["v_proj"], "r": 1, "lora_alpha": 16},
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 24, "use_rslora": True},
        {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"down_proj": 30}, "layers_to_transform": None},
        {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1], "lora_alpha": 30},
    ],
    ids=str,
)
def test_the_artifact_is_the_adapter_alone_and_peft_loads_it(tmp_path, base, options):
    trained = train(folder := tmp_path / "lora", base, **options)
    assert_every_decoder_agrees(folder, base, trained)
    artifact = unmerged(folder)
    assert {path.name for path in artifact.iterdir()} == {SETTINGS, WEIGHTS, MANIFEST}
    np.testing.assert_allclose(logits(loaded_by_peft(artifact, base)), logits(trained), atol=1e-4)
    found = facts_of(folder).adapter
    assert (found.artifact_bytes, found.rank) == (
        (artifact / WEIGHTS).stat().st_size,
        json.loads((artifact / SETTINGS).read_text())["r"],
    )


def test_on_a_quantized_base_it_is_as_close_to_peft_as_the_merged_artifact(tmp_path):
    base = tiny_checkpoint(tmp_path / "base")
    expected = logits(train(folder := tmp_path / "lora", base, loading={"dtype": "float32"}))
    build(str(folder), str(merged := tmp_path / "merged"), "w8a16")
    ours = decoded_logits(open_decoder(EmbeddedSettings(threads=1), ArtifactCheckpoint(merged), 256))
    trained = loaded_by_peft(folder, base, loading={"dtype": "float32"})
    assert_every_decoder_agrees(folder, base, trained, "w8a16", 1.5 * np.abs(ours - expected).max())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "it is a DoRA"),
        ({"init_lora_weights": "pissa"}, "changes its base's weights too"),
        ({"modules_to_save": ["lm_head"]}, "brings its own lm_head.weight"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "model.embed_tokens.weight"),
        ({"modules_to_save": ["o_proj"], "target_modules": ["q_proj"]}, "brings its own model.layers.0"),
        ({"trainable_token_indices": [5]}, "model.embed_tokens.weight"),
        ({"lora_bias": True}, "changes .*bias"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "adds layers"),
    ],
    ids=str,
)
def test_one_that_needs_more_than_a_product_is_merged_and_says_why(tmp_path, base, options, reason):
    folder = adapter(tmp_path / "lora", base, **options)
    with pytest.raises(RefusedError, match=f"must be merged into its base: .*{reason}") as refusal:
        unmerged(folder)
    facts = facts_of(folder)
    assert facts.adapter is None and facts.merge_reason in str(refusal.value)


def test_another_family_is_merged_and_a_whole_model_has_no_such_form(tmp_path, base):
    folder = adapter(tmp_path / "lora", tiny_checkpoint(tmp_path / "base", "gpt2"), target_modules=["c_attn"])
    assert "its base is a gpt2" in facts_of(folder).merge_reason
    with pytest.raises(RefusedError, match="not a chat model's LoRA"):
        build(str(base), str(tmp_path / "whole"), unmerged=True)


def test_its_own_template_and_end_token_are_kept_and_its_own_vocabulary_means_merging(tmp_path, base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    folder = adapter(tmp_path / "lora", tiny_checkpoint(tmp_path / "base", vocab_size=len(tokenizer)))
    tokenizer.save_pretrained(folder)
    assert facts_of(folder).adapter.tokenizer_changes == TokenizerChanges()
    other = next(token for token in tokenizer.added_tokens_decoder.values() if token.content != tokenizer.eos_token)
    tokenizer.chat_template, tokenizer.eos_token = "{{ messages[-1].content }}", other.content
    tokenizer.add_special_tokens({"pad_token": "<a pad with no embedding>"})
    tokenizer.save_pretrained(folder)
    assert facts_of(folder).merge_reason is None
    changes = facts_of(folder).adapter.tokenizer_changes
    assert (changes.chat_template, changes.end_tokens) == (tokenizer.chat_template, (tokenizer.eos_token_id,))
    assert changes.special_tokens["eos_token"] == other.content
    with edited_json(folder / "tokenizer.json") as document:
        document["normalizer"] = {"type": "Lowercase"}
    assert facts_of(folder).merge_reason == "its tokenizer encodes text differently from its base's"


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (3e38, "overflows")])
def test_numbers_that_are_not_finite_fail_the_build(tmp_path, base, value, cause):
    with edited_weights(folder := adapter(tmp_path / "lora", base)) as tensors:
        next(tensor for name, tensor in tensors.items() if "lora_B" in name)[0, 0] = value
    with pytest.raises(RefusedError, match=cause):
        unmerged(folder)
    assert not (tmp_path / "lora-unmerged" / MANIFEST).exists()
