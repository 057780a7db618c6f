"""Adapters with random options, bases and tensor names give PEFT's logits."""

import random
import re
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers

from quantize.build import build
from submission.errors import RefusedError
from tests.quantize.lora import (
    CAUSAL,
    change_settings,
    loaded_by_peft,
    logits,
    merged,
    read_merged,
    rename_weights,
    train,
)
from tests.quantize.test_families import wrapper
from tests.serving.engines import unmerged
from tests.support.checkpoints import VOCABULARY, tiny_checkpoint
from tests.support.families import tiny_family

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]  # PEFT warns of most of these options

# Each is a family of the table, so no draw waits for transformers to describe it.
BASES = ("llama", "llama-tied", "qwen2-tied", "gpt2", "gemma3-multimodal", "mixtral", "qwen3-moe")
INTROSPECTED_BASES = ("gpt_oss", "qwen3_5_moe-multimodal", "llama4-multimodal", "granitemoe", "deepseek_v3", "gpt_neox")
VARIANTS = (
    *({},) * 6,
    *({"use_dora": True},) * 2,
    {"lora_bias": True},
    {"init_lora_weights": "pissa"},
    {"init_lora_weights": "olora"},
    {"init_lora_weights": "gaussian"},
    {"kasa_config": {"beta": 0.1}},
    {
        "use_bdlora": {
            "target_modules_bd_a": ["v_proj"],
            "target_modules_bd_b": ["q_"],
            "nblocks": 2,
            "match_strict": False,
        }
    },
    {"layer_replication": [[0, 2], [1, 2]]},
)
# What trainers and wrappers do to the names in the file.
RENAMINGS = (
    *(lambda name: name,) * 3,
    lambda name: name.removeprefix("base_model.model."),
    lambda name: f"_orig_mod.{name}",
    lambda name: f"module.{name}",
    lambda name: re.sub(r"(\.[0-9]+)\.", r"\1._checkpoint_wrapped_module.", name, count=1),
    lambda name: re.sub(r"\.(lora_[AB])\.", r".\1.default.", name),
    lambda name: name.replace(".model.model.language_model.", ".model.language_model.model."),
)
# The draws that PEFT computes and that have no merged form, or whose file lacks rows that were trained on.
UNMERGEABLE = "has none there|layers of this .* are not all alike|lacks some tokens' rows"


def make_base(folder, kind):
    """Saves a base model, and returns the class that loads it."""
    family, loader = kind.removesuffix("-tied").removesuffix("-multimodal"), CAUSAL
    if kind.endswith("-multimodal"):
        wrapper(folder, family, tied=family == "gemma3")
        loader = transformers.AutoModelForImageTextToText
    elif kind in BASES:
        tiny_checkpoint(folder, family, tie_word_embeddings=kind.endswith(("-tied", "gpt2")))
    else:
        tiny_family(folder, family)
    loader.from_pretrained(folder, dtype=torch.float32).save_pretrained(folder)
    return loader


def draw_options(rng, kind):
    def sometimes(chance, **options):
        return options if rng.random() < chance else {}

    embedding = {"gpt2": "wte", "gpt_neox": "embed_in"}.get(kind, "embed_tokens")
    linear = {"gpt2": ["c_attn", "c_fc"], "gpt_neox": ["query_key_value", "dense"]}.get(kind, ["q_proj", "v_proj"])
    ends = rng.choice([[], [], ["lm_head"], [embedding], [embedding, "lm_head"]])
    regex = rf".*\.[01]\..*({'|'.join(linear)})" + "".join(f"|.*{end}" for end in ends)
    targets = rng.choice([linear + ends, linear + ends, regex, "all-linear"])
    saved = rng.choice([["lm_head"], [embedding], [embedding, "lm_head"], ["norm", "ln_f", "input_layernorm"]])
    tokens = rng.choice([[5, 300], {embedding: [7, 300], "lm_head": [7, 300]}, {embedding: [9], "lm_head": [300]}])
    options = {"target_modules": targets, **rng.choice(VARIANTS)}
    options |= sometimes(0.35, modules_to_save=saved) | sometimes(0.2, trainable_token_indices=tokens)
    options |= sometimes(0.3, ensure_weight_tying=True) | sometimes(0.2, use_rslora=True)
    options |= sometimes(0.3, rank_pattern={linear[0]: 2, r"layers\.1\..*down_proj": 6})
    options |= sometimes(0.3, alpha_pattern={"lm_head": 3, f"0.self_attn.{linear[1]}": 11, "gate_up_proj": 9})
    options |= sometimes(0.15, bias=rng.choice(["all", "lora_only"])) | sometimes(0.15, rows=VOCABULARY + 8)
    options |= sometimes(0.2, save={"save_embedding_layers": "rows" in options or rng.random() < 0.5})
    if re.search("moe|mixtral|oss|llama4|deepseek", kind):
        parameters = rng.choice([["gate_up_proj", "down_proj"], ["experts.down_proj"], ["experts.gate_up_proj"]])
        options |= sometimes(0.8, target_parameters=parameters)
    if "rows" in options:
        options["save"] = {"save_embedding_layers": True}
    narrowed = rng.choice(
        [
            {"target_modules": linear[:1]},
            {"target_modules": f".*{linear[1]}"},
            {"exclude_modules": linear[:1]},
            {"exclude_modules": r".*\.0\..*"},
            {"layers_to_transform": [1]},
            {"layers_to_transform": 0, "layers_pattern": ["layers", "h"]},
        ]
    )
    return options, sometimes(0.3, **narrowed)


def draw_adapter(rng, folder, base, kind, loader):
    """Saves the first random adapter that PEFT can train and reload. Returns its folder, logits and options."""
    for attempt in range(100):
        options, narrowed = draw_options(rng, kind)
        try:
            trained = logits(train(saved := folder / str(attempt), base, loader=loader, **options))
            expected = logits(loaded_by_peft(saved, base, options.get("rows"), loader))
            if not np.allclose(trained, expected, atol=1e-4):
                continue  # PEFT did not save or load all that was trained
            if narrowed:
                change_settings(saved, **narrowed)
                expected = logits(loaded_by_peft(saved, base, options.get("rows"), loader))
        except (ValueError, TypeError, KeyError, RuntimeError, AttributeError, IndexError):
            continue
        rename_weights(saved, rng.choice(RENAMINGS))
        return saved, expected, (options, narrowed)
    raise AssertionError("PEFT refused every draw")


def check_draws(tmp_path, kind, seeds):
    loader, compared = make_base(base := tmp_path / "base", kind), 0
    build(str(base), str(text_base := tmp_path / "text-base"), "none")
    for seed in seeds:
        folder, expected, draw = draw_adapter(random.Random(f"{kind} {seed}"), tmp_path / str(seed), base, kind, loader)
        try:
            ours = logits(merged(folder))
        except RefusedError as error:
            assert re.search(UNMERGEABLE, str(error)), draw
            continue
        np.testing.assert_allclose(ours, expected, atol=3e-3, err_msg=str(draw))
        with suppress(RefusedError):  # most draws must be merged
            plain = logits(loaded_by_peft(unmerged(folder), text_base))
            np.testing.assert_allclose(plain, expected, atol=3e-3, err_msg=str(draw))
        assert read_merged(folder).merge_version == read_merged(folder, compare_in_full=True).merge_version
        compared += 1
    assert compared > len(seeds) / 2


@pytest.mark.parametrize("kind", BASES)
def test_drawn_adapters_give_pefts_logits(tmp_path, kind):
    check_draws(tmp_path, kind, range(3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*BASES, *INTROSPECTED_BASES])
def test_more_drawn_adapters_give_pefts_logits(tmp_path, kind):
    check_draws(tmp_path, kind, range(3, 20))
