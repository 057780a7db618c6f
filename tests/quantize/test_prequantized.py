"""A checkpoint that is already quantized is checked, and passed through."""

import json

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

from submission.errors import RefusedError
from tests.quantize.test_families import wrapper
from tests.support.checkpoints import edited_json, edited_tensors, load_tensors, save_tokenizer
from tests.support.families import tiny_family
from tests.support.reference import IDS, distance, served, stock

pytestmark = pytest.mark.heavy

UP = "model.layers.1.mlp.up_proj"


def compressed(folder, preset, loader=transformers.AutoModelForCausalLM, ignore=("lm_head",)):
    """Quantizes a folder with compressed-tensors itself, using scales that roughly fit the random weights."""
    model = loader.from_pretrained(folder, dtype=torch.float32)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    largest = {"int": 2 ** (scheme.weights.num_bits - 1), "float": 448 if scheme.weights.num_bits == 8 else 6}
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data = (torch.rand(parameter.shape) / 10 + 0.15).div(largest[scheme.weights.type]).to(parameter)
        elif name.endswith(("_scale", "_zero_point")):
            parameter.data = torch.full(parameter.shape, name.endswith("_scale")).to(parameter)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return folder


def assert_passed_through(source, artifact):
    theirs, ours = load_tensors(source), load_tensors(artifact)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8)) for name in ours)


@pytest.mark.parametrize(
    ("preset", "label"),
    [
        *[("W8A16", "w8a16"), ("W4A16", "w4a16"), ("W4A16_ASYM", "w4a16"), ("W8A8", "w8a8")],
        *[("FP8", "fp8"), ("FP8_DYNAMIC", "fp8"), ("FP8_BLOCK", "fp8"), ("NVFP4A16", "fp4")],
    ],
)
def test_what_compressed_tensors_wrote(tmp_path, accepted, preset, label):
    facts, artifact = accepted(source := compressed(tiny_family(tmp_path, "llama"), preset), "w8a8")
    assert facts.prequantized == label
    assert bool(facts.notes) == (label != "w8a8")
    assert_passed_through(source, artifact)
    # transformers unpacks 4-bit floats only to bfloat16.
    expected = stock(source, torch.bfloat16 if label == "fp4" else torch.float32)(IDS)
    assert distance(served(artifact), expected) < 0.03


@pytest.mark.parametrize("profile", ["w8a16", "w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "llama4_text"])
def test_an_artifact_is_such_a_checkpoint(tmp_path, accepted, family, profile):
    before, source = accepted(tiny_family(tmp_path, family), profile)
    facts, artifact = accepted(source)
    assert facts.parameters == before.parameters
    assert_passed_through(source, artifact)
    np.testing.assert_array_equal(served(artifact), served(source))


def test_a_quantized_multimodal_model(tmp_path, accepted):
    expected = wrapper(tmp_path, "mistral3")
    ignore = ("lm_head", "re:.*vision_tower.*", "re:.*projector.*", "model.language_model.layers.0.mlp.down_proj")
    artifact = accepted(compressed(tmp_path, "W8A16", transformers.AutoModelForImageTextToText, ignore))[1]
    assert distance(served(artifact), expected) < 0.1
    assert distance(served(artifact), stock(artifact)(IDS)) < 0.02


def convert_to_fp8(folder, block=64):
    """Converts a folder to FP8 as DeepSeek and Qwen publish it, with one scale for each square block of weights."""
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            squares = tensors[name].float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scales = squares.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (squares / scales).reshape(tensors[name].shape).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    with edited_json(folder / "config.json") as config:
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
        config["quantization_config"] = settings
    return save_tokenizer(folder)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "glm4_moe"])
def test_fp8_in_blocks(tmp_path, accepted, family):
    facts, artifact = accepted(source := convert_to_fp8(tiny_family(tmp_path, family)))
    assert facts.prequantized == "fp8"
    assert_passed_through(source, artifact)
    assert distance(served(artifact), stock(source)(IDS)) < 0.02


@pytest.mark.parametrize(
    ("make", "name", "tensor", "message"),
    [
        (convert_to_fp8, "weight_scale_inv", None, rf"lack {UP}\.weight_scale_inv"),
        (convert_to_fp8, "weight_scale_inv", torch.ones(3, 3), r"has the shape \[3, 3\]"),
        (convert_to_fp8, "weight", torch.ones(256, 128), "says that the weights are FP8, but .* is not"),
        (lambda folder: compressed(folder, "W4A16"), "weight_scale", None, rf"lack {UP}\.weight_scale"),
        (lambda folder: compressed(folder, "W4A16"), "weight_packed", torch.ones(256, 16), "must be I32"),
        (lambda folder: compressed(folder, "W4A16"), "weight_g_idx", torch.ones(128), "does not call for"),
    ],
)
def test_one_that_does_not_fit_its_config_is_refused(tmp_path, accepted, make, name, tensor, message):
    with edited_tensors(make(tiny_family(tmp_path, "llama"))) as tensors:
        tensors.pop(f"{UP}.{name}", None)
        tensors |= {} if tensor is None else {f"{UP}.{name}": tensor}
    with pytest.raises(RefusedError, match=message):
        accepted(tmp_path)


def with_dense_sparsity(folder):
    with edited_json(compressed(tiny_family(folder, "llama"), "W8A8") / "config.json") as config:
        sparsity = {"format": "dense", "targets": ["Linear"], "ignore": ["lm_head"], "sparsity_structure": "2:4"}
        config["quantization_config"]["sparsity_config"] = sparsity
    return folder


def test_a_dense_sparsity_config_is_dropped_since_vllm_refuses_it(tmp_path, accepted):
    artifact = accepted(source := with_dense_sparsity(tmp_path), "w8a8")[1]
    assert "sparsity_config" not in json.loads((artifact / "config.json").read_text())["quantization_config"]
    assert_passed_through(source, artifact)
