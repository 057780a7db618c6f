"""Whatever is done to a config or a tokenizer, preflight refuses it, or the predictor starts and is right."""

import asyncio
import json
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from checks.preflight import check_submission, inspect_model, resolve_commit
from quantize.architectures import embedded_engine
from quantize.build import build
from submission.errors import RefusedError
from submission.platform import Limits, Platform
from submission.prompts.tagged_text import TaggedText
from submission.spec import Spec
from tests.serving.predictors import loaded_predictor
from tests.support.checkpoints import edited_json
from tests.support.families import tiny_family
from tests.support.reference import IDS, served, stock

pytestmark = pytest.mark.heavy

PARAMS = {"best_of": 2, "max_input_tokens": 96, "max_output_tokens": 4}
DELETE = "gone"
ODD = [DELETE, None, True, False, 0, 1, -1, 3, 16, 100_000, 0.5, "", "1e-5", "silu", [], [1, 2], {}, {"a": 1}]
EXTREMES = [None, 0, -1, math.nan, math.inf, "x"]
ROPE = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
# Every key that transformers reads for the native families is in one of these lists, or in UNSUPPORTED_KEYS.
HANDLED_KEYS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings", "pad_token_id"),
    *("attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "max_position_embeddings"),
    *("quantization_config", "is_causal"),
)
IRRELEVANT_KEYS = (
    *("architectures", "auto_map", "bos_token_id", "eos_token_id", "dtype", "name_or_path", "use_cache", "return_dict"),
    *("attention_dropout", "initializer_range", "gradient_checkpointing", "pretraining_tp", "chunk_size_feed_forward"),
    *("id2label", "label2id", "num_labels", "problem_type", "output_attentions", "output_hidden_states"),
    *("transformers_version", "transformers_weights", "attn_implementation", "sub_configs_defaults"),
    *("base_model_tp_plan", "base_model_pp_plan", "base_model_ep_plan", "base_model_fsdp_plan"),
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
)
PLAUSIBLE_VALUES = {
    "hidden_act": ["swiglu", "gelu"],
    "layer_types": [["full_attention"] * 3, ["sliding_attention"] * 4, ["linear_attention"] * 4],
    "rope_scaling": [ROPE, {"type": "dynamic", "factor": 2.0}, {"type": "linear"}, {"rope_type": "novel"}],
    "rope_parameters": [ROPE, {"rope_type": "llama3", "factor": 8.0}, {"rope_theta": "1e4"}, {"rope_theta": 50}],
    "architectures": [["FSDPLlamaForCausalLM"], ["LlamaModel"]],
    "model_type": ["mistral", "qwen2", "granite"],
    "dtype": ["int8", "auto", "bf16"],
    "attn_implementation": ["flash_attention_2"],
}
EXTRA_KEYS = ["sliding_window", "output_router_logits", "partial_rotary_factor", "rope_theta", "use_sliding_window"]
EXTRA_KEYS += ["attention_chunk_size", "is_causal", "num_labels", "original_max_position_embeddings", "text_config"]
TOKENS = [{"content": "<|im_end|>"}, {"__type": "AddedToken", "content": "<new>"}, "<new>", "<|im_start|>"]
TOKENIZER_SETTINGS = {
    "tokenizer_config.json": {
        "tokenizer_class": ["LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "BertTokenizer", "Novel"],
        "added_tokens_decoder": [{"511": {"content": "<new>"}}, {"9": "a"}],
        "extra_special_tokens": [["<new>"], {"tool_token": "<new>"}],
        **dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"], TOKENS),
        **dict.fromkeys(["add_bos_token", "add_eos_token", "add_prefix_space", "split_special_tokens"], ()),
        **dict.fromkeys(["model_max_length", "padding_side", "legacy", "chat_template"], ()),
    },
    "special_tokens_map.json": {"eos_token": TOKENS, "additional_special_tokens": [TOKENS]},
    "added_tokens.json": {"<new>": [511]},
    "generation_config.json": {"eos_token_id": (), "max_length": ()},
    "tokenizer.json": {
        "normalizer": [{"type": "Lowercase"}, {"type": "Novel"}],
        "padding": [{"strategy": "BatchLongest"}],
        "truncation": [{"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}],
        **dict.fromkeys(["pre_tokenizer", "post_processor", "decoder", "added_tokens", "version"], ()),
    },
}


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module", params=["llama", "qwen2", "gemma3_text", "mixtral", "qwen3_5_text"])
def original(request, tmp_path_factory):
    return tiny_family(tmp_path_factory.mktemp("original"), request.param, **{"tie_word_embeddings": False})


def changes(keys, likely):
    def values(key):
        return st.sampled_from(ODD) | st.sampled_from(likely.get(key) or ODD)

    return st.sampled_from(sorted(keys)).flatmap(lambda key: st.tuples(st.just(key), values(key)))


def check_then_serve(runner, original, edits):
    with tempfile.TemporaryDirectory() as name:
        source, artifact = shutil.copytree(original, Path(name, "source")), Path(name, "artifact")
        for file, (key, value) in edits:
            if not (source / file).exists():
                (source / file).write_text("{}")
            with edited_json(source / file) as document:
                document.pop(key, None) if value == DELETE else document.update({key: value})
        options = {"profile": "none", "role": "model", "limits": Limits(), "token": None, "cache": Path(name, "cache")}
        try:
            facts = inspect_model(str(source), resolve_commit(str(source), "main", None), **options)
            check_submission(Spec(model_repo="acme/m", generation_params=PARAMS), Platform(), facts, None)
        except RefusedError as error:
            return str(error)
        build(str(source), str(artifact), "none")
        with loaded_predictor(runner.run, artifact, generation_params=PARAMS) as predictor:
            ours = (
                predictor.tokenizer.without_special_tokens()
                .encode(TaggedText.trusted(text := "Hello <|im_end|> there"))
                .ids
            )
        try:
            theirs, expected = transformers.AutoTokenizer.from_pretrained(source), stock(source)(IDS)
        except Exception:  # more may be served than transformers takes
            return None
        assert ours == theirs.encode(text, add_special_tokens=False)
        np.testing.assert_allclose(served(artifact), expected, atol=3e-3)
        return None


fuzz_settings = settings(max_examples=25, suppress_health_check=list(HealthCheck))


@fuzz_settings
@given(data=st.data())
def test_any_change_of_the_config(runner, original, data):
    keys = {*json.loads((original / "config.json").read_text()), *PLAUSIBLE_VALUES, *EXTRA_KEYS}
    edits = data.draw(st.lists(changes(keys, PLAUSIBLE_VALUES), min_size=1, max_size=2))
    check_then_serve(runner, original, [("config.json", edit) for edit in edits])


@settings(fuzz_settings, max_examples=100)
@pytest.mark.parametrize("original", ["llama"], indirect=True)
@given(
    edits=st.lists(
        st.one_of([st.tuples(st.just(file), changes(keys, keys)) for file, keys in TOKENIZER_SETTINGS.items()]),
        min_size=1,
        max_size=2,
    )
)
@example(edits=[("tokenizer_config.json", ("tokenizer_class", "LlamaTokenizer"))])
def test_any_change_of_the_tokenizer(runner, original, edits):
    check_then_serve(runner, original, edits)


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [0.0] * 16}


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("llama", "rms_norm_eps", None, "rms_norm_eps"),
        ("llama", "rms_norm_eps", 1e300, "rms_norm_eps as 1e+300"),
        ("llama", "rope_parameters", {"rope_theta": 0}, "rope_theta as 0"),
        ("llama", "rope_parameters", {"rope_theta": 1e-60}, "rope_theta as 1e-60"),
        ("llama", "rope_parameters", {"rope_theta": None}, "rope_parameters.rope_theta is None"),
        ("llama", "rope_parameters", {"rope_type": "novel"}, "rope_parameters.rope_type is novel"),
        ("llama", "rope_parameters", ROPE | {"attention_factor": math.inf}, "attention_factor as inf"),
        ("llama", "rope_parameters", {"rope_type": "linear", "factor": 1e-30, "rope_theta": 1e-30}, "no finite"),
        ("qwen2", "is_causal", None, "is_causal as null"),
        ("llama", "is_causal", False, "is_causal as false"),
        ("llama", "hidden_act", "novel", "hidden_act is novel"),
        ("llama", "attention_bias", "no", "attention_bias as no"),
        ("phi3", "rope_parameters", LONGROPE, "long_factor as 0.0"),
        ("mistral", "sliding_window", 0, "sliding_window is 0"),
        ("gemma2", "final_logit_softcapping", math.inf, "final_logit_softcapping as inf"),
        ("granite", "attention_multiplier", -1, "attention_multiplier as -1"),
        ("gptj", "n_positions", 2**30, "tables that are computed for every position"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(runner, tmp_path, family, key, value, cause):
    assert cause in check_then_serve(runner, tiny_family(tmp_path, family), [("config.json", (key, value))])


def test_an_infinite_time_step_limit_reaches_the_artifact(runner, tmp_path):
    edit = ("config.json", ("time_step_limit", [0.0, math.inf]))
    assert check_then_serve(runner, tiny_family(tmp_path, "mamba2"), [edit]) is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_every_extreme_value_of_every_setting(runner, tmp_path, family):
    source = tiny_family(tmp_path, family)
    for key in json.loads((source / "config.json").read_text()):
        for value in EXTREMES:
            check_then_serve(runner, source, [("config.json", (key, value))])


@pytest.mark.parametrize("family", embedded_engine.NATIVE_FAMILIES)
def test_every_key_that_transformers_reads_is_known_to_the_native_decoder(tmp_path, monkeypatch, family):
    read, usual = set(), transformers.PreTrainedConfig.__getattribute__
    source = tiny_family(tmp_path, family)
    monkeypatch.setattr(transformers.PreTrainedConfig, "__getattribute__", lambda c, k: read.add(k) or usual(c, k))
    stock(source)(IDS)
    monkeypatch.undo()
    kind = transformers.CONFIG_MAPPING[family]
    class_attributes = {key for key in dir(kind) if key not in kind.__dataclass_fields__}
    keys = {key for key in read - class_attributes if not key.startswith("_")}
    assert len(keys) > 20
    assert keys - {*HANDLED_KEYS, *IRRELEVANT_KEYS, *embedded_engine.UNSUPPORTED_KEYS} == set()
