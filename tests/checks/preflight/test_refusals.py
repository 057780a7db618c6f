"""Each broken checkpoint is refused from its headers, with the file or tensor at fault and a remedy."""

import json
import shutil

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from checks.preflight import inspect_model, resolve_commit
from quantize.build import build
from submission.errors import RefusedError
from submission.platform import Limits
from tests.support.checkpoints import edited_json, edited_tensors, split_in_shards, tiny_classifier

INDEX, WEIGHTS = "model.safetensors.index.json", "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:5af571cb\nsize 269060552\n"


def read_facts(folder, role="model"):
    commit, cache = resolve_commit(str(folder), "main", None), folder.parent / "cache"
    return inspect_model(str(folder), commit, profile="w8a16", role=role, limits=Limits(), token=None, cache=cache)


def edit_config(file="config.json", **changes):
    def change(folder):
        with edited_json(folder / file) as document:
            document |= changes

    return change


def without_tensors(*parts):
    def change(folder):
        with edited_tensors(folder) as tensors:
            for name in [name for name in tensors if any(part in name for part in parts)]:
                del tensors[name]

    return change


def with_tensor(name, tensor):
    def change(folder):
        with edited_tensors(folder) as tensors:
            tensors[name] = tensor

    return change


def replace_files(*removed, **written):
    def change(folder):
        for name in removed:
            (folder / name).unlink()
        for name, text in written.items():
            (folder / name.replace("__", ".")).write_text(text)

    return change


def index_entry(name, file):
    def change(folder):
        split_in_shards(folder)
        with edited_json(folder / INDEX) as index:
            index["weight_map"][name] = file

    return change


def listed_but_absent(folder):
    without_tensors(UP)(folder)
    index_entry(UP, "model-00001-of-00003.safetensors")(folder)


def lost_shard(index):
    return lambda folder: split_in_shards(folder, index=index)[1].unlink()


def truncated(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])


def two_sets(folder):
    shutil.copy(folder / WEIGHTS, folder / "model-00001-of-00001.safetensors")
    split_in_shards(folder, index=False)


def tensor_twice(folder):
    save_file(
        {UP: torch.ones(1)}, split_in_shards(folder, 2, index=False)[0].with_name("model-00000-of-00002.safetensors")
    )


def broken_merges(folder):
    with edited_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["model"]["merges"].append(["absent", "token"])


MANY_TOKENS = {str(n): {"content": f"<extra{n}>"} for n in range(469, 520)}
CASES = {
    "absent shard": (
        lost_shard(True),
        rf"{INDEX} names model-00002-of-00003.safetensors, which .* does not have. Upload",
    ),
    "incomplete set": (lost_shard(False), "has 2 of 3 shards, and lacks model-00002-of-00003.safetensors. Upload"),
    "two sets": (two_sets, "2 complete sets of shards .* Delete the stale set"),
    "tensor twice": (tensor_twice, f"{UP} is in both"),
    "listed but absent": (listed_but_absent, f"the weights lack {UP}. Save"),
    "parent folder": (index_entry(UP, "../m.safetensors"), r"names \.\./m.safetensors, outside its own folder"),
    "absolute name": (index_entry(UP, "/data/m.safetensors"), "names /data/m.safetensors, outside its own folder"),
    "no shard": (index_entry(UP, "config.json"), "names config.json, which is no shard"),
    "empty index": (replace_files(WEIGHTS, model__safetensors__index__json="{}"), "has no weight_map"),
    "missing layer": (
        without_tensors(".layers.1."),
        r"describes 2 layers.* nothing of layer 1 \(such as model.layers.1\.",
    ),
    "missing tensor": (without_tensors(UP), f"the weights lack {UP}. Save"),
    "extra layer": (edit_config(num_hidden_layers=1), "describes 1 layers, but the weights go on to model.layers.1"),
    "wrong width": (
        edit_config(intermediate_size=96),
        r"gate_proj.weight in .* \[128, 64\], but .* \[96, 64\]; the same goes for",
    ),
    "wrong vocabulary": (edit_config(vocab_size=500), r"embed_tokens.weight in .* \[512, 64\], but .* \[500, 64\]"),
    "wrong head size": (edit_config(head_dim=32), r"q_proj.weight in .* \[64, 64\], but .* \[128, 64\]"),
    "uneven heads": (edit_config(num_key_value_heads=3), "4 attention heads, no multiple of its 3"),
    "size as text": (edit_config(hidden_size="64"), "gives hidden_size as '64', not a whole number"),
    "endless layers": (edit_config(num_hidden_layers=10**9), "gives num_hidden_layers as 1000000000"),
    "truncated": (truncated, f"{WEIGHTS} is truncated: it has .* Upload it again"),
    "pointer": (replace_files(model__safetensors=POINTER), f"{WEIGHTS} is a Git LFS pointer"),
    "bin pointer": (replace_files(WEIGHTS, pytorch_model__bin=POINTER), "pytorch_model.bin is a Git LFS pointer"),
    "tokenizer pointer": (replace_files(tokenizer__json=POINTER), "tokenizer.json is a Git LFS pointer"),
    "not a bin": (replace_files(WEIGHTS, pytorch_model__bin="<html>"), "pytorch_model.bin is not a PyTorch file"),
    "adapter": (replace_files(WEIGHTS, "config.json", adapter_model__safetensors=""), "only an adapter .* Merge it"),
    "unmerged adapter": (with_tensor("q_proj.lora_A.weight", torch.ones(1)), "lora_A.weight.* merge_and_unload"),
    "gguf": (replace_files(WEIGHTS, "config.json", q4__gguf=""), r"only GGUF files \(q4.gguf\). Submit"),
    "consolidated": (
        replace_files(WEIGHTS, consolidated__safetensors=""),
        r"\(consolidated.safetensors\). Use save_pretrained",
    ),
    "no weights": (replace_files(WEIGHTS), "has no weights"),
    "no config": (replace_files("config.json"), "has no config.json"),
    "bad config": (replace_files(config__json='{"a": 1,}'), "config.json cannot be read: .* line 1, column"),
    "deep config": (replace_files(config__json='{"a":' * 200 + "1" + "}" * 200), "config.json is nested too deeply"),
    "bad generation config": (replace_files(generation_config__json="[]"), "generation_config.json cannot be read"),
    "quantized": (edit_config(quantization_config={"quant_method": "awq"}), r"already quantized \(awq\). Submit"),
    "quantized tensors": (with_tensor("model.q_proj.qweight", torch.ones(1)), "already quantized: .*q_proj.qweight"),
    "int8": (with_tensor(UP, torch.ones(128, 64, dtype=torch.int8)), f"{UP} is stored as I8"),
    "remote code": (
        edit_config(auto_map={"AutoModelForCausalLM": "own.Own"}),
        r"remote code \(auto_map names own.Own\)",
    ),
    "remote type": (edit_config(model_type="own", auto_map={"AutoConfig": "own.Config"}), "needs remote code"),
    "architecture": (
        edit_config(model_type="t5"),
        "model_type t5, an architecture that cannot be served as a chat model",
    ),
    "another head": (edit_config(architectures=["LlamaForTokenClassification"]), "Classification, which has no head"),
    "no head": (without_tensors("lm_head"), "no head: lm_head.weight is missing"),
    "no tokenizer": (replace_files("tokenizer.json"), "has no tokenizer.* Copy"),
    "no merges": (replace_files("tokenizer.json", vocab__json="{}"), "vocab.json but no merges.txt"),
    "empty tokenizer": (replace_files(tokenizer__json="{}"), "tokenizer.json holds no vocabulary"),
    "bad sentencepiece": (
        replace_files("tokenizer.json", tokenizer__model="text"),
        "tokenizer.model holds no vocabulary",
    ),
    "large tokenizer": (
        edit_config("tokenizer_config.json", added_tokens_decoder=MANY_TOKENS),
        "has 520 tokens, but model.embed_tokens.weight has only 512 rows, so <extra512> has no embedding",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_preflight_and_the_build_refuse_alike(case, llama, tmp_path):
    change, message = CASES[case]
    change(llama)
    with pytest.raises(RefusedError, match=message) as early:
        read_facts(llama)
    with pytest.raises(RefusedError) as late:
        build(str(llama), str(tmp_path / "out"))
    assert str(early.value) == str(late.value) and str(llama) in str(early.value)
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_does_not_load(llama):
    broken_merges(llama)
    with pytest.raises(RefusedError, match=r"cannot load its tokenizer .*absent"):
        read_facts(llama)


def test_every_damaged_shard_is_named_at_once(llama):
    for path in split_in_shards(llama)[1:]:
        path.write_bytes(b"")
    with pytest.raises(RefusedError, match=r"(?s)2 problems.*00002-of.*truncated.*00003-of.*truncated"):
        read_facts(llama)


def test_a_missing_expert(pristine, tmp_path):
    without_tensors("layers.1.block_sparse_moe.experts.3.")(
        folder := shutil.copytree(pristine("mixtral"), tmp_path / "m")
    )
    with pytest.raises(RefusedError, match=r"lack model\.layers\.1\.block_sparse_moe\.experts\.3\.w1"):
        read_facts(folder)


def test_a_reward_repo_that_is_no_classifier(llama):
    with pytest.raises(RefusedError, match="LlamaForCausalLM, which is no sequence classifier"):
        read_facts(llama, "reward")


@pytest.mark.parametrize(
    ("architecture", "change", "message"),
    [
        ("gpt2", without_tensors("score"), "no classifier head: score.weight"),
        ("bert", without_tensors("classifier"), "lack classifier.weight"),
        ("bert", without_tensors("layer.1.output.dense.bias"), "lack bert.encoder.layer.1.output.dense.bias"),
        ("bert", edit_config(id2label={0: "a", 1: "b"}), r"classifier.weight in .* \[1, 64\], but .* \[2, 64\]"),
        ("bert", edit_config(id2label={0: "a", 1: "b", 2: "c"}), "has 3 labels"),
    ],
)
def test_a_broken_reward_model(architecture, change, message, tmp_path):
    folder = tiny_classifier(tmp_path / "reward", architecture)
    assert read_facts(folder, "reward").context == 2048
    change(folder)
    with pytest.raises(RefusedError, match=message):
        read_facts(folder, "reward")


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "gemma3", "gpt2", "bert", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["content", "vocab", "0"]), inner),
    max_leaves=3,
)
_MORE_KEYS = ["auto_map", "text_config", "quantization_config", "id2label", "added_tokens_decoder", "chat_template"]


@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(data=st.data())
@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "tokenizer.json"])
def test_any_value_in_a_setting_gives_facts_or_a_refusal(file, llama, pristine, data):
    document = json.loads((pristine("llama") / file).read_text())
    document[data.draw(st.sampled_from([*document, *_MORE_KEYS]))] = data.draw(_VALUES)
    (llama / file).write_text(json.dumps(document))
    try:
        assert json.loads(read_facts(llama).model_dump_json())["parameters"] > 0
    except RefusedError as error:
        assert str(error).replace("\n", "").isprintable() and str(error).endswith(".")
