"""Whatever mix of files a repo holds, its artifact is the model that `from_pretrained` loads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantize.formats.small_files import TRANSFORMERS_VERSION, uses_versioned_files
from quantize.formats.weight_files import find_weights
from storage.source import open_source
from submission.errors import RefusedError
from tests.support.checkpoints import edited_json, load_tensors, split_in_shards

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"


def configure(folder, **changes):
    with edited_json(folder / "config.json") as config:
        config |= changes


def single_file_beside_an_index(folder, other):
    split_in_shards(folder)
    save_file(other, folder / SINGLE)


def bin_beside_safetensors(folder, other):
    torch.save(other, folder / "pytorch_model.bin")


def bin_beside_indexed_shards(folder, other):
    split_in_shards(folder)
    torch.save(other, folder / "pytorch_model.bin")


def bin_beside_shards_with_no_index(folder, other):
    split_in_shards(folder, index=False)
    torch.save(other, folder / "pytorch_model.bin")


def indexed_bins_beside_shards_with_no_index(folder, other):
    split_in_shards(folder, stem="pytorch_model", ending="bin")
    save_file(other, folder / SINGLE)
    split_in_shards(folder, index=False)


def stale_shards(folder, other):
    split_in_shards(folder, 2)
    save_file(other, folder / SINGLE)
    split_in_shards(folder, 3)


def config_names_another_file(folder, other):
    save_file(other, folder / "tuned.safetensors")
    configure(folder, transformers_weights="tuned.safetensors")


def config_names_the_only_file(folder, other):
    (folder / SINGLE).unlink()
    config_names_another_file(folder, other)


def config_names_the_index(folder, other):
    single_file_beside_an_index(folder, other)
    configure(folder, transformers_weights=INDEX)


def config_names_the_usual_file(folder, other):
    configure(folder, transformers_weights=SINGLE)


def index_points_to_the_wrong_shards(folder, other):
    split_in_shards(folder)
    with edited_json(folder / INDEX) as index:
        files = list(index["weight_map"].values())
        index["weight_map"] = dict(zip(index["weight_map"], files[::-1], strict=True))


def index_lists_too_much_and_too_little(folder, other):
    split_in_shards(folder)
    with edited_json(folder / INDEX) as index:
        index["weight_map"]["model.rotary_emb.inv_freq"] = index["weight_map"].pop(NORM)


def later_shard_repeats_tensors(folder, other):
    last = split_in_shards(folder)[-1]
    save_file(other | load_file(last), last.with_name("repeated"))
    last.with_name("repeated").replace(last)


def earlier_shard_repeats_tensors(folder, other):
    first = split_in_shards(folder)[0]
    save_file(other | load_file(first), first.with_name("repeated"))
    first.with_name("repeated").replace(first)


# Each mix, and whether artifacts of earlier releases must not be reused for it.
MIXES = {
    single_file_beside_an_index: False,
    bin_beside_safetensors: False,
    bin_beside_indexed_shards: False,
    bin_beside_shards_with_no_index: True,
    indexed_bins_beside_shards_with_no_index: True,
    stale_shards: False,
    config_names_another_file: True,
    config_names_the_only_file: True,
    config_names_the_index: True,
    config_names_the_usual_file: False,
    index_points_to_the_wrong_shards: False,
    index_lists_too_much_and_too_little: False,
    later_shard_repeats_tensors: True,
    earlier_shard_repeats_tensors: False,
}


def assert_same_model(source, artifact):
    (theirs, report), (ours, _) = (
        AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True) for folder in (source, artifact)
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        assert torch.equal(ours(torch.arange(40)[None]).logits, theirs(torch.arange(40)[None]).logits)


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: mix.__name__)
def test_the_weights_are_those_that_transformers_chooses(mix, llama, pristine, accepted):
    mix(llama, load_tensors(pristine("llama", seed=1)))
    assert_same_model(llama, accepted(llama, "none")[1])
    assert find_weights(open_source(str(llama), "main", None)).was_misread == MIXES[mix]


@pytest.mark.parametrize("held", [EMBEDDING, HEAD])
def test_an_index_may_list_both_of_a_tied_pair_where_the_shards_hold_one(held, pristine, accepted, tmp_path):
    source = shutil.copytree(pristine("llama", tie_word_embeddings=True), tmp_path / "tied")
    save_file({held if name == EMBEDDING else name: t for name, t in load_tensors(source).items()}, source / SINGLE)
    split_in_shards(source)
    with edited_json(source / INDEX) as index:
        index["weight_map"] |= dict.fromkeys((EMBEDDING, HEAD), index["weight_map"][held])
    assert_same_model(source, accepted(source, "none")[1])


@pytest.mark.parametrize("name", ["absent.safetensors", "../model.safetensors", "tokenizer.json", 7])
def test_transformers_weights_that_transformers_would_not_load_are_refused(name, llama, accepted):
    configure(llama, transformers_weights=name)
    with pytest.raises(RefusedError, match=f"gives transformers_weights as {name}"):
        accepted(llama)


@pytest.mark.parametrize(("release", "is_used"), [("4.0.0", True), ("99.0.0", False)])
def test_a_versioned_config_and_tokenizer_replace_the_plain_ones(release, is_used, llama, accepted):
    config, tokenizer = (json.loads((llama / f"{stem}.json").read_text()) for stem in ("config", "tokenizer"))
    tokenizer["model"]["merges"] = []
    (llama / f"config.{release}.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    (llama / f"tokenizer.{release}.json").write_text(json.dumps(tokenizer))
    configure(llama, configuration_files=[f"config.{release}.json"])
    with edited_json(llama / "tokenizer_config.json") as settings:
        settings["fast_tokenizer_files"] = [f"tokenizer.{release}.json"]
    _, artifact = accepted(llama, "none")
    assert_same_model(llama, artifact)
    ours, theirs = (AutoTokenizer.from_pretrained(folder)("the river").input_ids for folder in (artifact, llama))
    assert ours == theirs and (len(ours) == len("the river")) == is_used
    assert uses_versioned_files(open_source(str(llama), "main", None)) == is_used


def test_versioned_files_are_chosen_for_the_pinned_transformers(root):
    assert f"transformers=={TRANSFORMERS_VERSION}" in (root / "constraints.txt").read_text().split()
