"""Each tensor of an adapter is applied, left out as PEFT leaves it out, or refused by name."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.transformers_weight_conversion import _MODEL_TO_CONVERSION_PATTERN, _MOE_TARGET_MODULE_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantize.adapters.planning.targets import CONVERTED_EXPERTS, DEFAULT_TARGETS
from submission.errors import RefusedError
from tests.quantize.lora import (
    adapter,
    assert_same_logits,
    change_settings,
    edited_weights,
    loaded_by_peft,
    logits,
    merged,
    read_merged,
    rename_weights,
    train,
)
from tests.quantize.test_random_adapters import make_base
from tests.support.checkpoints import VOCABULARY

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]  # PEFT warns of most of these options

PREFIX, ATTENTION = "base_model.model.", ["q_proj", "v_proj"]


def short(options):
    return json.dumps(options, default=str)[:90]


@pytest.fixture
def base(pristine):
    return pristine("llama", dtype="float32")


@pytest.fixture
def tied(pristine):
    return pristine("llama", dtype="float32", tie_word_embeddings=True)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("options", "stays_tied", "version"),
    [
        ({}, True, 1),
        ({"target_modules": ["lm_head"]}, False, 2),
        ({"target_modules": ["embed_tokens"], "use_dora": True}, False, 2),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True, 2),
        ({"target_modules": ["lm_head"], "ensure_weight_tying": True, "alpha_pattern": {"lm_head": 2}}, False, 2),
        ({"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}, False, 1),
        ({"modules_to_save": ["lm_head"]}, False, 1),
        ({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, True, 1),
        ({"rows": VOCABULARY + 4}, True, 1),
        ({"rows": VOCABULARY + 4, "trainable_token_indices": [3, VOCABULARY]}, True, 1),
        ({"trainable_token_indices": {"lm_head": [3]}}, False, 1),
    ],
    ids=short,
)
def test_a_tied_head_is_untied_only_where_training_untied_it(folder, tied, options, stays_tied, version):
    trained = train(folder, tied, **options)
    assert_same_logits(ours := merged(folder), trained)
    assert ours.config.tie_word_embeddings == stays_tied
    assert any("untied" in note for note in read_merged(folder).notes) != stays_tied
    assert read_merged(folder).merge_version == version


def test_a_shared_lora_that_came_apart_in_16_bits_keeps_both_halves(folder, pristine):
    base = pristine("llama", tie_word_embeddings=True)
    train(folder, base, target_modules=["embed_tokens"], ensure_weight_tying=True)
    ours, expected = logits(merged(folder)), logits(loaded_by_peft(folder, base).float())
    assert np.std(ours - expected) < 0.03 * np.std(expected)


def test_two_values_for_one_tied_tensor_are_refused(folder, tied):
    change_settings(adapter(folder, tied, modules_to_save=["embed_tokens", "lm_head"]), modules_to_save=None)
    with pytest.raises(RefusedError, match=r"different values for model.embed_tokens.weight and lm_head.weight"):
        read_merged(folder)


@pytest.mark.parametrize(
    ("trained", "changes", "left_out"),
    [
        ({}, {"target_modules": ["q_proj"]}, "layers.0.mlp.down_proj.lora_A"),
        ({}, {"target_modules": None}, "layers.0.mlp.down_proj.lora_A"),
        ({}, {"target_modules": r".*\.1\..*_proj"}, "layers.0.mlp.down_proj.lora_A"),
        ({}, {"exclude_modules": ["mlp.up_proj"]}, "layers.0.mlp.up_proj.lora_A"),
        ({"target_modules": ATTENTION}, {"layers_to_transform": 0}, "layers.1.self_attn.q_proj.lora_A"),
        ({"target_modules": ["q_proj", "lm_head"]}, {"target_modules": "all-linear"}, "lm_head.base_layer.weight"),
        ({"trainable_token_indices": [4]}, {"trainable_token_indices": None}, "trainable_tokens_delta"),
    ],
    ids=short,
)
def test_what_the_config_does_not_target_is_left_out_with_a_note(folder, base, trained, changes, left_out):
    change_settings(adapter(folder, base, **trained), **changes)
    assert_same_logits(merged(folder), loaded_by_peft(folder, base))
    checkpoint = read_merged(folder)
    assert any("PEFT ignores" in note and left_out in note for note in checkpoint.notes)
    assert checkpoint.merge_version == 2


@pytest.mark.parametrize("layers", [2, 3], ids=["as listed", "shortened"])
def test_full_names_obey_layers_to_transform_only_where_peft_shortens_them(folder, pristine, layers):
    base = pristine("llama", dtype="float32", num_hidden_layers=layers)
    names = [
        name.removeprefix(PREFIX) for name, module in train(folder, base).named_modules() if name.endswith("_proj")
    ]
    change_settings(folder, target_modules=names, layers_to_transform=[1])
    assert_same_logits(merged(folder), loaded_by_peft(folder, base))


def test_a_saved_module_that_the_config_does_not_list_is_loaded_as_peft_loads_it(folder, tied):
    change_settings(adapter(folder, tied, modules_to_save=["lm_head", "norm"]), modules_to_save=None)
    assert_same_logits(merged(folder), loaded_by_peft(folder, tied))
    assert read_merged(folder).merge_version == 1


@pytest.mark.parametrize(
    "options",
    [
        {"lora_bias": True, "target_modules": ["q_proj", "down_proj"]},
        {"layer_replication": [[0, 2], [0, 1]], "lora_bias": True},
        {"init_lora_weights": "pissa", "use_dora": True},
        {"init_lora_weights": "olora", "target_modules": ["up_proj", "down_proj", "embed_tokens", "lm_head"]},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "orthogonal"},
        {"kasa_config": {"beta": 0.1}},
        {"use_bdlora": {"target_modules_bd_a": ["v_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2}}
        | {"target_modules": ATTENTION},
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": {"buffer_size": 1}, "target_modules": ["q_proj"]},
        # TRL sets these when a chat template brings new tokens.
        {"rows": VOCABULARY + 2, "modules_to_save": ["lm_head"]}
        | {"trainable_token_indices": {"embed_tokens": [VOCABULARY, VOCABULARY + 1]}},
    ],
    ids=short,
)
def test_options_with_a_merged_form_are_merged(folder, base, options):
    trained = train(folder, base, **options)
    assert_same_logits(merged(folder), trained)
    assert not read_merged(folder).notes


def test_a_qwen3_moes_layers_are_replicated_unless_some_are_dense(folder, pristine):
    options = {"target_modules": ATTENTION, "layer_replication": [[0, 2], [1, 2]]}
    trained = train(folder, pristine("qwen3-moe", dtype="float32", mlp_only_layers=[]), **options)
    assert_same_logits(merged(folder), trained)
    with pytest.raises(RefusedError, match="are not all alike"):
        read_merged(adapter(folder.with_name("uneven"), pristine("qwen3-moe", mlp_only_layers=[0]), **options))


def test_trainable_tokens_alone_can_grow_the_vocabulary(folder, tied):
    options = {"rows": VOCABULARY + 2, "save": {"save_embedding_layers": False}}
    trained = train(folder, tied, trainable_token_indices=[VOCABULARY + 1, 7, VOCABULARY], **options)
    assert_same_logits(merged(folder), trained)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "olora"}, {"lora_bias": True}], ids=short
)
def test_options_on_transposed_layers(folder, pristine, options):
    trained = train(folder, pristine("gpt2", dtype="float32"), **options)
    assert_same_logits(merged(folder), trained)


def test_a_tensor_of_many_blocks_gives_the_same_result(folder, tied, monkeypatch):
    monkeypatch.setattr("quantize.formats.tensor_reader.BLOCK", 3000)
    trained = train(folder, tied, target_modules=["embed_tokens", "lm_head", "up_proj"], use_dora=True)
    assert_same_logits(merged(folder), trained)


def test_an_extraction_laid_out_as_mergekit_writes_it(folder, pristine):
    """mergekit gives full-name ranks, saves norms and embeddings whole, and writes biases that PEFT never loads."""
    base = pristine("qwen2", dtype="float32")
    ranks = {"model.layers.0.self_attn.q_proj": 2, "model.layers.1.mlp.up_proj": 3}
    saved = ["embed_tokens", "input_layernorm", "post_attention_layernorm", "norm", "lm_head"]
    train(folder, base, lora_alpha=4, rank_pattern=ranks, alpha_pattern=ranks, modules_to_save=saved)
    with edited_weights(folder) as tensors:
        tensors[f"{PREFIX}model.layers.0.self_attn.q_proj.lora_B.bias"] = torch.ones(64)
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    assert_same_logits(merged(folder), loaded_by_peft(folder, base))
    assert "q_proj.lora_B.bias" in read_merged(folder).notes[0]


def test_missing_matrices_are_noted(folder, base):
    change_settings(adapter(folder, base, target_modules=["q_proj"]), target_modules=ATTENTION)
    assert_same_logits(merged(folder), loaded_by_peft(folder, base))
    assert "targets model.layers.0.self_attn.v_proj" in read_merged(folder).notes[0]


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def empty(tensors):
    tensors |= {name: torch.empty(0) for name in tensors}


def unprefix_one(tensors):
    tensors["model.norm.weight"] = torch.ones(64)


@pytest.mark.parametrize(
    ("trained", "changes", "edit", "message"),
    [
        ({}, {"target_modules": ["lm_head"]}, None, "would change nothing: PEFT would load none of its tensors"),
        ({"target_modules": ["lm_head"]}, {}, drop("lora_"), "would change nothing"),
        ({}, {}, drop("1.mlp.up_proj.lora_B"), "no pair of matrices lora_A and lora_B for model.layers.1.mlp.up_proj"),
        ({}, {}, empty, "with no values, as DeepSpeed ZeRO-3"),
        ({}, {}, unprefix_one, "holds model.norm.weight without the prefix"),
        ({}, {"modules_to_save": ["lm_head"]}, None, "lacks lm_head.weight"),
        ({}, {"alora_invocation_tokens": [5]}, None, "aLoRA acts only after those tokens"),
        ({}, {"init_lora_weights": "lora_ga"}, None, "lora_ga, which changes the base model"),
        ({}, {"layer_replication": [[0, 3]]}, None, r"\[0, 3\] in layer_replication, but the base has 2 layers"),
        ({}, {"layer_replication": [[0, 2]] * 600}, None, "more than 1,024 layers"),
        ({"lora_bias": True, "target_modules": ["lm_head"]}, {}, None, "adds a bias to lm_head"),
        ({"rows": 520, "target_modules": ["lm_head"]}, {}, drop("base_layer"), "trained with resized embeddings"),
        ({"rows": 520, "target_modules": ["lm_head"]}, {}, None, "lacks some tokens' rows"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(folder, base, trained, changes, edit, message):
    change_settings(adapter(folder, base, **trained), **changes)
    with edited_weights(folder) as tensors:
        if edit:
            edit(tensors)
    with pytest.raises(RefusedError, match=message) as refusal:
        read_merged(folder)
    assert "base_repo" not in str(refusal.value)


@pytest.mark.slow
def test_a_setting_of_any_type_is_merged_or_refused(folder, base):
    settings = json.loads((adapter(folder, base, target_modules=ATTENTION) / "adapter_config.json").read_text())
    values = [True, -1, "(", [[1, "a"]], {"q_proj": [None], "nblocks": 0}]
    unread = ("base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "lora_dropout", "megatron_core")
    for key in [key for key in (*settings, "lora_B_layout") if key not in unread]:
        for value in values:
            (folder / "adapter_config.json").write_text(json.dumps(settings | {key: value}))
            try:
                assert read_merged(folder).changes
            except RefusedError as error:
                assert str(folder) in str(error)


def test_a_multimodal_adapter_that_changes_no_language_model_is_refused(tmp_path, folder):
    loader = make_base(base := tmp_path / "base", "gemma3-multimodal")
    with pytest.raises(RefusedError, match="would change nothing: it changes only parts that are not served"):
        read_merged(adapter(tmp_path / "vision", base, loader=loader, target_modules=["fc1"]))
    trained = train(folder, base, loader=loader, target_modules=r".*(model\.language_model.*q_proj|fc1)")
    rename_weights(folder, lambda name: name.replace("model.model.language_model.", "model.language_model.model."))
    assert_same_logits(merged(folder), trained)
    assert "parts that are not served are left out" in read_merged(folder).notes[1]
    rename_weights(folder, lambda name: name.replace("language_model.model.", "llm.model."))
    with pytest.raises(RefusedError, match=r"changes llm\.model\.layers\.0.*which the base calls model\.layers\.0"):
        read_merged(change_settings(folder, target_modules=["q_proj"]))


SLOW_PATTERN = "(.*)*(.*)*(.*)*!"


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": SLOW_PATTERN},
        {"exclude_modules": SLOW_PATTERN},
        {"modules_to_save": [SLOW_PATTERN]},
        {"rank_pattern": {SLOW_PATTERN: 4}},
        {"alpha_pattern": {SLOW_PATTERN: 4}},
        {"layers_pattern": SLOW_PATTERN, "layers_to_transform": [0]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_pattern_that_never_finishes_is_refused(folder, base, monkeypatch, changes):
    monkeypatch.setattr("quantize.adapters.planning.patterns.CPU_SECONDS", 0.2)
    with pytest.raises(RefusedError, match=f"patterns in {next(iter(changes))} that take more than"):
        read_merged(change_settings(adapter(folder, base), **changes))


def test_many_plain_patterns_match_as_in_peft(folder, base):
    patterns = {f"model.layers.{number}.mlp.up_proj": number + 1 for number in range(1, 200)} | {
        "._proj": 9,
        "p.proj": 2,
    }
    trained = train(folder, base, alpha_pattern=dict(sorted(patterns.items())))
    assert_same_logits(merged(folder), trained)


def test_the_build_imports_no_torch(folder, base):
    train(folder, base, target_modules=r".*q_proj", init_lora_weights="pissa")
    command = [sys.executable, "-X", "importtime", "-m", "quantize", folder, folder.with_name("artifact")]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {"torch", "transformers"} & {line.split()[-1] for line in imports.splitlines() if line}


def test_the_tables_of_families_are_pefts():
    for family, targets in DEFAULT_TARGETS.items():
        assert list(targets) == TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[family]
    converted = {
        family: set(_MOE_TARGET_MODULE_MAPPING[pattern]) - {"gate"}
        for family, pattern in _MODEL_TO_CONVERSION_PATTERN.items()
        if pattern in _MOE_TARGET_MODULE_MAPPING and family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    }
    assert {family: set(names) for family, names in CONVERTED_EXPERTS.items()} == converted


def test_a_base_on_the_hub_can_be_read_more_than_once(hub, folder, tied):
    """DoRA on embeddings, PiSSA and a replicated layer each go back in the base's file."""
    hub.publish("acme/base", tied)
    options = {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}
    for number, more in enumerate([{"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2], [0, 2]]}]):
        trained = train(each := folder / str(number), tied, **options, **more)
        assert_same_logits(merged(change_settings(each, base_model_name_or_path="acme/base")), trained)
