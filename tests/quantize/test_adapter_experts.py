"""LoRAs on fused experts, however the base stores those and the adapter lays out its matrices."""

import pytest
import torch

from quantize.build import build
from tests.quantize.lora import CAUSAL, assert_same_logits, change_settings, edited_weights, merged, read_merged, train
from tests.support.checkpoints import load_tensors
from tests.support.families import tiny_family

pytestmark = pytest.mark.filterwarnings("ignore")

EXPERTS, RANK = 4, 4
BOTH = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def family_base(folder, family, **changes):
    tiny_family(folder, family, **changes)
    CAUSAL.from_pretrained(folder, dtype=torch.float32).save_pretrained(folder)
    return folder


def expert_pairs(tensors):
    return [(name, name.replace("lora_A", "lora_B")) for name in tensors if ".experts." in name and "lora_A" in name]


@pytest.mark.parametrize(
    ("family", "changes", "parameters"),
    [
        ("gpt_oss", {"intermediate_size": 128}, ["gate_up_proj", "down_proj", "router.weight"]),
        ("gpt_oss", {"intermediate_size": 128}, ["down_proj"]),
        pytest.param("qwen3_5_moe_text", {}, ["down_proj"], marks=pytest.mark.slow),
        pytest.param("granitemoe", {}, ["gate_up_proj", "down_proj"], marks=pytest.mark.slow),
        pytest.param("nemotron_h", {}, ["up_proj", "down_proj"], marks=pytest.mark.slow),
    ],
)
def test_fused_experts_are_merged_also_where_they_are_square(tmp_path, monkeypatch, family, changes, parameters):
    monkeypatch.setattr("quantize.formats.tensor_reader.BLOCK", 50_000)  # so that a block ends inside an expert
    base = family_base(tmp_path / "base", family, **changes)
    trained = train(folder := tmp_path / "adapter", base, target_modules=["q_proj"], target_parameters=parameters)
    assert_same_logits(merged(folder), trained)


@pytest.mark.slow
def test_llama_4s_experts_are_merged_before_they_are_taken_apart(tmp_path):
    base, options = family_base(tmp_path / "base", "llama4_text"), {"target_parameters": ["gate_up_proj", "down_proj"]}
    trained = train(folder := tmp_path / "adapter", base, target_modules=["q_proj"], lora_alpha=2 * RANK, **options)
    assert_same_logits(merged(folder), trained)
    build(str(folder), str(tmp_path / "ours"))
    build(str(tmp_path / "adapter-artifact"), str(tmp_path / "expected"))
    ours, expected = load_tensors(tmp_path / "ours"), load_tensors(tmp_path / "expected")
    assert ours.keys() == expected.keys() and all(torch.equal(ours[name], expected[name]) for name in ours)


@pytest.mark.parametrize(
    ("inner", "parameters"), [(48, BOTH["target_parameters"]), (64, ["down_proj"])], ids=["oblong", "square"]
)
def test_matrices_that_peft_0_18_saved_transposed(tmp_path, pristine, inner, parameters):
    base = pristine("qwen3-moe", dtype="float32", moe_intermediate_size=inner)
    trained = train(folder := tmp_path / "adapter", base, **BOTH | {"target_parameters": parameters})
    assert read_merged(folder).merge_version == 1
    with edited_weights(folder) as tensors:
        for a, b in expert_pairs(tensors):
            by_expert = tensors[a].unflatten(0, (EXPERTS, RANK)), tensors[b].unflatten(1, (RANK, EXPERTS))
            tensors[a], tensors[b] = (each.permute(2, 1, 0) for each in by_expert[::-1])
            tensors[a], tensors[b] = tensors[a].flatten(0, 1), tensors[b].flatten(1)
    assert_same_logits(merged(change_settings(folder, peft_version="0.18.1")), trained)
    assert read_merged(folder).merge_version == 2


def test_columns_that_unsloth_says_are_grouped_by_expert(tmp_path, pristine):
    trained = train(folder := tmp_path / "adapter", pristine("qwen3-moe", dtype="float32"), **BOTH)
    with edited_weights(folder) as tensors:
        for _, b in expert_pairs(tensors):
            tensors[b] = tensors[b].unflatten(1, (RANK, EXPERTS)).transpose(1, 2).flatten(1)
    assert_same_logits(merged(change_settings(folder, lora_B_layout="grouped_by_expert")), trained)
    assert read_merged(folder).merge_version == 2


def test_a_config_that_names_the_experts_by_their_old_modules(tmp_path, pristine):
    old = ["q_proj", "w1", "w2", "w3", "gate"]
    trained = train(folder := tmp_path / "adapter", pristine("mixtral", dtype="float32"), target_modules=old)
    change_settings(folder, target_modules=old, target_parameters=None, rank_pattern={}, alpha_pattern={})
    assert_same_logits(merged(folder), trained)


def test_an_adapter_with_matrices_for_each_expert(tmp_path, pristine):
    """transformers 4 had a module for each projection of each expert."""
    base = pristine("qwen3-moe", dtype="float32")
    trained = train(folder := tmp_path / "adapter", base, **BOTH | {"target_parameters": ["down_proj"]})
    with edited_weights(folder) as tensors:
        for a, b in expert_pairs(tensors):
            left, right = tensors.pop(b), tensors.pop(a)
            for expert in range(EXPERTS):
                tensors[a.replace("lora_A", f"{expert}.down_proj.lora_A")] = right[expert * RANK :][:RANK]
                tensors[b.replace("lora_B", f"{expert}.down_proj.lora_B")] = left[:, expert::EXPERTS]
    change_settings(folder, target_modules=["q_proj", "down_proj"], target_parameters=None)
    assert_same_logits(merged(folder), trained)
    assert read_merged(folder).merge_version == 1
