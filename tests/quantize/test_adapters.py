"""A LoRA passes preflight, is built, and is served as `PeftModel` computes it."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from checks.preflight import inspect_model, resolve_commit
from components.planning.planner import Planner
from quantize.build import build
from submission.errors import RefusedError
from submission.platform import Limits, Platform
from submission.spec import Spec
from tests.quantize.lora import CAUSAL, SETTINGS, WEIGHTS, adapter, loaded_by_peft, logits
from tests.quantize.test_families import wrapper
from tests.support.checkpoints import VOCABULARY, edited_json, load_tensors
from tests.support.families import tiny_family
from tests.support.hub import TOKEN
from tests.support.reference import distance, served

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning")]  # PEFT warns of tying


def assert_merges(accepted, folder, base, **options):
    expected = logits(loaded_by_peft(folder, base, **options))
    artifact = accepted(folder, "none")[1]
    assert distance(served(artifact), expected) < 1e-4
    return artifact


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 7}, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 20}},
        {"target_modules": ["v_proj"], "layers_to_transform": [1]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "save": {"save_embedding_layers": False}},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"use_dora": True},
        {"bias": "all"},
        {"save": {"safe_serialization": False}},
    ],
    ids=lambda settings: json.dumps(settings)[:70],
)
def test_it_merges_as_peft_does(tmp_path, pristine, accepted, settings, tied):
    base = pristine("qwen2", dtype="float32", tie_word_embeddings=tied)
    assert_merges(accepted, adapter(tmp_path, base, **settings), base)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {}),
        ("qwen3_5_text", {}),
        ("gpt_neox", {"target_modules": ["query_key_value"]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("qwen3_moe", {}),
    ],
)
def test_other_families_merge(tmp_path, accepted, family, settings):
    base = tiny_family(tmp_path / "base", family)
    CAUSAL.from_pretrained(base, dtype=torch.float32).save_pretrained(base)
    assert_merges(accepted, adapter(tmp_path / "adapter", base, **settings), base)


def test_a_multimodal_model_merges(tmp_path, accepted):
    loader, base = transformers.AutoModelForImageTextToText, tmp_path / "base"
    wrapper(base, "gemma3")
    loader.from_pretrained(base, dtype=torch.float32).save_pretrained(base)
    folder = adapter(tmp_path / "adapter", base, loader=loader, target_modules=["q_proj", "down_proj"])
    assert_merges(accepted, folder, base, loader=loader)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_are_pefts_to_a_rounding(tmp_path, pristine, accepted, dtype):
    base = pristine("llama", dtype=dtype)
    expected = loaded_by_peft(folder := adapter(tmp_path, base), base).merge_and_unload().state_dict()
    ours = load_tensors(accepted(folder, "none")[1])
    assert ours.keys() == expected.keys()
    for name, tensor in ours.items():
        torch.testing.assert_close(tensor, expected[name], atol=2**-9 if dtype == "bfloat16" else 2**-12, rtol=2**-7)


def test_it_is_quantized_as_its_merged_model_would_be(tmp_path, llama, accepted, same_as):
    same_as(folder := adapter(tmp_path / "adapter", llama), accepted(folder, "none")[1])


def test_its_own_tokenizer_and_grown_embeddings_are_used(tmp_path, pristine, accepted):
    base, rows = pristine("llama", dtype="float32"), VOCABULARY + 2
    folder = adapter(tmp_path, base, rows=rows, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, chat_template="{{ messages }}")
    tokenizer.add_tokens([f"<|new{number}|>" for number in range(rows - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    ours = transformers.AutoTokenizer.from_pretrained(assert_merges(accepted, folder, base, rows=rows))
    assert (len(ours), ours.chat_template) == (rows, "{{ messages }}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3, and only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, which changes the base model"),
        ({"trainable_token_indices": [1]}, "no trainable_tokens_delta of the shape"),
        ({"r": 5}, "the rank 5, but its matrices have 4"),
        ({"lora_alpha": "6"}, "gives lora_alpha as 6, not a number"),
        ({"alpha_pattern": {"(q_proj": 1}}, "invalid regular expression in alpha_pattern"),
        ({"use_dora": True}, "use_dora disagree"),
        ({"base_model_name_or_path": None}, "names no base.*base_repo"),
        ({"base_model_name_or_path": "/content/drive/base"}, "/content/drive/base"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused(tmp_path, llama, accepted, changes, message):
    with edited_json(adapter(tmp_path / "adapter", llama) / SETTINGS) as settings:
        settings |= changes
    with pytest.raises(RefusedError, match=message):
        accepted(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("other", "message"),
    [({"hidden_size": 32}, "but the base's weight is"), ({"num_hidden_layers": 1}, "layers.1.* cannot be matched")],
)
def test_the_wrong_base_is_refused(tmp_path, llama, pristine, other, message):
    with pytest.raises(RefusedError, match=message):
        build(str(adapter(tmp_path / "adapter", llama)), str(tmp_path / "out"), base=str(pristine("llama", **other)))


def test_a_diverged_adapter_is_refused(tmp_path, llama):
    tensors = load_file(path := adapter(tmp_path / "adapter", llama) / WEIGHTS)
    save_file(tensors | {min(tensors): tensors[min(tensors)] * torch.nan}, path)
    with pytest.raises(RefusedError, match=r"the adapter of model\.layers\.0.*NaN"):
        build(str(path.parent), str(tmp_path / "out"))


@pytest.fixture
def published(hub, llama, tmp_path):
    """Returns a function that publishes acme/lora with the given base, and returns its commit."""
    folder = adapter(tmp_path / "adapter", llama)

    def publish(base):
        with edited_json(folder / SETTINGS) as settings:
            settings["base_model_name_or_path"] = base
        return hub.publish("acme/lora", folder)

    return publish


def facts_of(cache, limits=None, token=None, **base):
    options = {"profile": "w8a16", "role": "model", "limits": limits or Limits(), "token": token, "cache": cache}
    return inspect_model("acme/lora", resolve_commit("acme/lora", "main", None), **options, **base)


def test_an_upload_cannot_name_a_folder_of_this_machine(tmp_path, llama, published):
    published(str(llama))
    with pytest.raises(RefusedError, match="which is no repo on the Hub"):
        facts_of(tmp_path / "cache")
    assert facts_of(tmp_path / "cache", base=str(llama)).base_repo == str(llama)


def test_a_private_base_needs_the_platforms_permission(tmp_path, hub, llama, published):
    commit = hub.publish("other/secret", llama, private=True)
    published("other/secret")
    assert facts_of(tmp_path / "cache", Limits(private_repos=("other/*",)), TOKEN).base_commit == commit
    with pytest.raises(RefusedError, match="other/secret"):
        facts_of(tmp_path / "cache", token=TOKEN)


def test_the_base_is_pinned_and_names_the_artifact(tmp_path, hub, llama, pristine, published):
    def plan(previous=None, update_source=False):
        return Planner(Platform(), previous=previous, update_source=update_source).plan(spec, "a")

    commit, spec = hub.publish("acme/base", llama), Spec(model_repo="acme/lora")
    published("acme/base")
    first = plan()
    assert first.model.build_arguments()[10:14] == ["--base", "acme/base", "--base-revision", commit]
    later = hub.publish("acme/base", shutil.copytree(pristine("llama", seed=1), tmp_path / "later"))
    assert plan(first).model == first.model
    moved = plan(first, update_source=True)
    assert moved.model.facts.base_commit == later and moved.model.uri != first.model.uri
