"""Compares every profile and family with the compressed-tensors library, and loads the result in stock transformers."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.quantizer_accuracy import MODEL, download, load, predictions, score, windows
from quantize.architectures.families import DECODERS, ENCODERS
from quantize.build import build
from storage.manifest import MANIFEST
from submission.errors import RefusedError
from tests.support.checkpoints import ARCHITECTURES, edited_tensors, load_tensors, tiny_classifier

PROFILES = ["w8a16", "w8a8", "fp8", "w4a16"]
# The error relative to a weight's norm. Gaussian rows lose about 0.006, 0.026 and 0.10.
MAX_ERROR = {"w8a16": 0.01, "w8a8": 0.01, "fp8": 0.03, "w4a16": 0.12, "none": 0}
TOKENS = torch.arange(3, 43)[None]
UP = "model.layers.0.mlp.up_proj.weight"


def build_manifest(source, dest, profile, **options):
    return build(str(source), str(dest), profile, **options).manifest


def quantization_of(artifact):
    return json.loads((artifact / "config.json").read_text())["quantization_config"]


def schemes_of(artifact):
    return list(QuantizationConfig.model_validate(quantization_of(artifact)).config_groups.values())


def decompressed(artifact):
    """Returns the artifact's tensors, unpacked by compressed-tensors."""
    tensors, schemes = (
        load_tensors(artifact),
        schemes_of(artifact) if "quantization" in (artifact / "config.json").read_text() else [],
    )
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith("_scale")]:
        scheme = schemes[-1] if ".experts." in name else schemes[0]
        parts = {
            f"weight{end}": tensors.pop(name + end)
            for end in ("", "_packed", "_scale", "_shape")
            if name + end in tensors
        }
        parts["weight_scale"] = parts["weight_scale"].float()
        tensors[name] = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
    return tensors


def relative_error(ours, original):
    return float((ours.double() - original.double()).norm() / original.double().norm().clamp_min(1e-300))


@pytest.mark.parametrize("profile", [*PROFILES, "none"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_stock_transformers_loads_it_with_the_right_weights(architecture, profile, pristine, tmp_path):
    source = pristine(architecture)
    build_manifest(source, tmp_path, profile)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert model(TOKENS).logits.isfinite().all()
    loaded = model.state_dict()
    for name, original in load(source).state_dict().items():
        quantized = "_proj" in name and architecture != "gpt2"
        assert relative_error(loaded[name], original) <= (MAX_ERROR[profile] if quantized else 0), name
    assert (
        AutoTokenizer.from_pretrained(tmp_path)("hello").input_ids
        == AutoTokenizer.from_pretrained(source)("hello").input_ids
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("profile", PROFILES)
def test_the_library_packs_the_same_bytes(profile, dtype, pristine, tmp_path):
    source = pristine("llama", dtype=dtype)
    build_manifest(source, tmp_path, profile)
    ours, (scheme,) = load_tensors(tmp_path), schemes_of(tmp_path)
    weights = {name: weight for name, weight in load_tensors(source).items() if "_proj" in name}
    assert len(weights) == 14
    for name, weight in weights.items():
        scale = ours[f"{name}_scale"]
        assert scale.dtype == weight.dtype
        # The weight-only profiles divide exactly; the others as the library does, in the weights' own type.
        precision = weight.dtype if scheme.input_activations else torch.float32
        state = {"weight": weight.to(precision), "weight_scale": scale.to(precision)}
        if profile != "w4a16":
            assert torch.equal(scale[:, 0], calculate_qparams(weight.amin(1), weight.amax(1), scheme.weights)[0])
        for part, theirs in BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme).items():
            mine = ours[name.removesuffix("weight") + part]
            assert part == "weight_scale" or (
                mine.dtype == theirs.dtype and torch.equal(mine.double(), theirs.double())
            )


@pytest.mark.parametrize("profile", PROFILES)
def test_no_tensor_loses_more_than_under_the_librarys_own_scales(profile, pristine, tmp_path):
    build_manifest(pristine("llama"), tmp_path, profile)
    ours, (scheme,) = decompressed(tmp_path), schemes_of(tmp_path)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    for name, weight in load_tensors(pristine("llama")).items():
        if "_proj" in name:
            groups = weight.view(len(weight), -1, scheme.weights.group_size or weight.shape[1])
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            packed = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
            theirs = compressor.decompress(packed | {"weight_scale": scale.float()}, scheme)["weight"]
            assert relative_error(ours[name], weight) <= relative_error(theirs, weight), name


@pytest.mark.parametrize(("profile", "preset"), [("w8a8", "W8A8"), ("fp8", "FP8_DYNAMIC"), ("w4a16", "W4A16")])
def test_the_config_is_the_librarys_preset(profile, preset, pristine, tmp_path):
    build_manifest(pristine("llama", hidden_size=128), tmp_path, profile)
    (ours,), theirs = schemes_of(tmp_path), preset_name_to_scheme(preset, ["Linear"])
    assert (ours.weights, ours.input_activations) == (theirs.weights, theirs.input_activations)


@pytest.mark.parametrize("profile", PROFILES)
def test_the_manifest_names_the_worst_tensor(profile, pristine, tmp_path):
    worst = build_manifest(pristine("mixtral"), tmp_path, profile).worst_error
    ours = decompressed(tmp_path)
    errors = {name: relative_error(ours[name], weight) for name, weight in load_tensors(pristine("mixtral")).items()}
    assert worst.tensor == max(errors, key=errors.get)
    assert worst.relative_error == pytest.approx(errors[worst.tensor], abs=1e-6)


@pytest.mark.parametrize(("hidden", "inner", "group"), [(128, 256, 128), (128, 192, 64), (64, 96, 32)])
def test_w4a16_takes_the_largest_group_that_fits(hidden, inner, group, pristine, tmp_path):
    build_manifest(pristine("llama", hidden_size=hidden, intermediate_size=inner), tmp_path, "w4a16")
    assert schemes_of(tmp_path)[0].weights.group_size == group


@pytest.mark.parametrize(("profile", "multiple"), [("w4a16", 32), ("w8a16", 4)])
def test_columns_that_cannot_be_packed_are_refused(profile, multiple, pristine, tmp_path):
    source = pristine("llama", intermediate_size=101)
    with pytest.raises(RefusedError, match=rf"down_proj.weight has 101 columns.*multiple of {multiple}\b"):
        build_manifest(source, tmp_path, profile)
    assert build_manifest(source, tmp_path, "fp8").worst_error.relative_error < MAX_ERROR["fp8"]


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3-moe"])
def test_routers_are_ignored_under_the_names_of_both_engines(architecture, pristine, tmp_path):
    from compressed_tensors.utils.match import match_name

    build_manifest(pristine(architecture), tmp_path, "w8a16")
    ignore = quantization_of(tmp_path)["ignore"]
    stored = [name.rpartition(".")[0] for name in load_tensors(pristine(architecture))]
    ignored = {name for name in stored if any(match_name(name, rule) for rule in ignore)}
    assert ignored == {name for name in stored if name == "lm_head" or name.endswith(".gate")} and len(ignored) == 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("profile", PROFILES)
def test_zero_and_tiny_rows_come_back(profile, dtype, llama, tmp_path):
    with edited_tensors(llama) as tensors:
        tensors |= {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
        tensors[UP][0] = 0
        tensors[UP][1] *= 1e-4
        tensors[UP][2] = torch.finfo(tensors[UP].dtype).smallest_normal / 64
        tensors[UP.replace("up", "down")].zero_()
    build_manifest(llama, tmp_path / "out", profile)
    ours = decompressed(tmp_path / "out")
    assert all(scale.min() > 0 for name, scale in load_tensors(tmp_path / "out").items() if name.endswith("_scale"))
    assert not ours[UP][0].any() and not ours[UP.replace("up", "down")].any()
    assert relative_error(ours[UP][1], tensors[UP][1]) < 1.5 * MAX_ERROR[profile]
    assert ours[UP][2].abs().max() <= 2 * tensors[UP][2, 0]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize(("name", "profile"), [(UP, "w8a16"), (UP, "none"), ("model.norm.weight", "w4a16")])
def test_nan_and_infinity_are_refused_by_name(name, profile, value, llama, tmp_path):
    with edited_tensors(llama) as tensors:
        tensors[name].view(-1)[-1] = value
    with pytest.raises(RefusedError, match=f"{name} in model.safetensors holds NaN or infinity"):
        build_manifest(llama, tmp_path / "out", profile)
    assert not (tmp_path / "out" / MANIFEST).exists()
    assert not list((tmp_path / "out").glob("*.safetensors*"))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma3", *ENCODERS])
@torch.no_grad()
def test_a_reward_model_is_not_quantized(architecture, tmp_path):
    source = tiny_classifier(tmp_path / "source", architecture)
    assert build_manifest(source, tmp_path / "out", "w4a16", role="reward").worst_error is None
    ours, theirs = (AutoModelForSequenceClassification.from_pretrained(f) for f in (tmp_path / "out", source))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize("model_type", DECODERS)
def test_the_defaults_are_those_of_transformers(model_type):
    config = AutoConfig.for_model(model_type)
    given = {key: value for key, value in DECODERS[model_type].defaults.items() if value is not None}
    assert given == {key: getattr(config, key) for key in given}


@pytest.mark.slow
def test_w8a16_agrees_with_the_real_135m(tmp_path):
    source = download(MODEL)
    build_manifest(source, tmp_path, "w8a16")
    text = windows(source, 3)
    original = list(predictions(load(source), text))
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert score(predictions(model, text), original, text).agreement.mean() >= 0.96
