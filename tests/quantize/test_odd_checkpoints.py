"""Unusual but valid checkpoints, as merges and fine-tunes often are, build to the model that their author meant."""

import io
import json
import shutil

import pytest
import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from quantize.build import build
from tests.support.checkpoints import edited_json, edited_tensors, load_tensors, split_in_shards

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
TOKENS = torch.arange(3, 43)[None]


@pytest.fixture
def tied(pristine, tmp_path):
    return shutil.copytree(pristine("llama", tie_word_embeddings=True), tmp_path / "tied")


@torch.no_grad()
def logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model(TOKENS).logits


def test_other_weights_beside_the_shards(llama, pristine, same_as):
    split_in_shards(llama)
    save_file({"tok_embeddings.weight": torch.ones(2)}, llama / "consolidated.safetensors")
    save_file({EMBEDDING: torch.ones(2)}, llama / "model-00001-of-00001.safetensors")
    torch.save({EMBEDDING: torch.ones(2)}, llama / "pytorch_model.bin")
    for name in ("training_args.bin", "adapter_config.json", "model-q4.gguf", "modeling_llama.py"):
        (llama / name).write_text("stale")
    _, artifact = same_as(llama, pristine("llama"))
    assert not [path for path in artifact.iterdir() if path.suffix not in (".json", ".safetensors")]


def test_a_stale_index_beside_a_single_file(llama, pristine, same_as):
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: "gone.safetensors"}}))
    same_as(llama, pristine("llama"))


def test_a_complete_set_of_shards_with_no_index(llama, pristine, same_as):
    split_in_shards(llama, index=False)
    (llama / "model-00002-of-00007.safetensors").write_text("left from another save")
    same_as(llama, pristine("llama"))


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("zipped", [True, False])
def test_bin_shards_only(zipped, index, llama, pristine, same_as):
    split_in_shards(llama, stem="pytorch_model", ending="bin", index=index, _use_new_zipfile_serialization=zipped)
    same_as(llama, pristine("llama"))


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_a_bin_with_shared_sliced_and_transposed_tensors(options, tied, pristine, same_as):
    state = AutoModelForCausalLM.from_pretrained(tied).state_dict()
    state[EMBEDDING] = state[HEAD] = state[HEAD].clone()
    q, k, v = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv")
    state[q] = state[q].T.contiguous().T
    state[k], state[v] = torch.cat([state[k], state[v]]).chunk(2)
    state["model.norm.weight"] = torch.nn.Parameter(state["model.norm.weight"].clone())
    torch.save(state, tied / "pytorch_model.bin", **options)
    (tied / "model.safetensors").unlink()
    same_as(tied, pristine("llama", tie_word_embeddings=True))


@pytest.mark.parametrize("stored", [(EMBEDDING, HEAD), (HEAD,)])
def test_tied_embeddings_with_a_stored_head(stored, tied, pristine, same_as):
    with edited_tensors(tied) as tensors:
        shared = tensors.pop(EMBEDDING)
        tensors |= {name: shared.clone() for name in stored}
    facts, artifact = same_as(tied, pristine("llama", tie_word_embeddings=True))
    assert HEAD not in load_tensors(artifact) and not facts.notes
    assert facts.parameters == AutoModelForCausalLM.from_pretrained(tied).num_parameters()


def test_a_stored_head_that_differs_is_kept(llama, pristine, accepted):
    with edited_json(llama / "config.json") as config:
        config["tie_word_embeddings"] = True
    facts, artifact = accepted(llama, "none")
    assert "the stored head differs" in facts.notes[0]
    assert json.loads((artifact / "config.json").read_text())["tie_word_embeddings"] is False
    assert torch.equal(logits(artifact), logits(pristine("llama")))


def test_a_head_that_differs_only_in_its_last_row_is_kept(pristine, tmp_path):
    source = shutil.copytree(pristine("llama", tie_word_embeddings=True, vocab_size=5000), tmp_path / "source")
    with edited_tensors(source) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][-1, -1] += 1
    build(str(source), str(tmp_path / "out"))
    assert torch.equal(load_tensors(tmp_path / "out")[HEAD], tensors[HEAD])


def test_a_padded_vocabulary(pristine, accepted):
    facts, artifact = accepted(pristine("llama", vocab_size=5000))
    assert logits(artifact).shape[-1] == facts.vocabulary == 5000 > len(AutoTokenizer.from_pretrained(artifact))


def test_leftover_buffers_are_dropped_silently_and_unknown_tensors_with_a_note(llama, pristine, same_as):
    with edited_tensors(llama) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.full((8,), float("nan"))
        tensors["v_head.summary.weight"] = torch.ones(1, 64)
    (note,) = same_as(llama, pristine("llama"))[0].notes
    assert note.startswith("v_head.summary.weight is no part of a LlamaForCausalLM")


def test_gpt2_as_first_published(pristine, same_as, tmp_path):
    source = shutil.copytree(pristine("gpt2"), tmp_path / "gpt2")
    with edited_tensors(source) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    assert "no Linear layers to quantize" in same_as(source, pristine("gpt2"))[0].notes[0]


def test_rarer_layouts_that_a_config_can_ask_for(pristine, accepted):
    for source in (
        pristine("gemma"),
        pristine("llama", attention_bias=True, mlp_bias=True),
        pristine("qwen3-moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]),
    ):
        facts, artifact = accepted(source, "none")
        assert not facts.notes and torch.equal(logits(artifact), logits(source))


def test_the_older_spelling_of_config_keys(pristine, accepted, tmp_path):
    source = shutil.copytree(pristine("qwen3-moe"), tmp_path / "old")
    with edited_json(source / "config.json") as config:
        config["torch_dtype"], config["num_experts"] = config.pop("dtype"), config.pop("num_local_experts")
        config["rope_theta"], config["rope_scaling"] = config.pop("rope_parameters")["rope_theta"], None
    (facts, artifact), (newer, _) = accepted(source, "none"), accepted(pristine("qwen3-moe"), "none")
    assert (facts.parameters, facts.context, facts.dtype) == (newer.parameters, 2048, "bfloat16")
    assert torch.equal(logits(artifact), logits(pristine("qwen3-moe")))


def test_a_config_that_names_another_dtype_than_most_weights_have(llama, accepted):
    with edited_json(llama / "config.json") as config, edited_tensors(llama) as tensors:
        config["dtype"] = "float16"
        tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    config = json.loads((accepted(llama)[1] / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"


def test_remote_code_that_transformers_has_built_in(pristine, accepted, tmp_path):
    source = shutil.copytree(pristine("phi3"), tmp_path / "phi3")
    with edited_json(source / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "c.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    facts, artifact = accepted(source, "none")
    assert "is not run" in facts.notes[0] and "auto_map" not in (artifact / "config.json").read_text()
    assert torch.equal(logits(artifact), logits(pristine("phi3")))


@torch.no_grad()
def test_a_multimodal_gemma_3_gives_its_language_model(pristine, accepted, tmp_path):
    source = shutil.copytree(pristine("gemma3"), tmp_path / "gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=json.loads((source / "config.json").read_text()),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).float().eval()
    whole.save_pretrained(source)
    facts, artifact = accepted(source, "none")
    assert (facts.architecture, len(facts.notes)) == ("Gemma3ForCausalLM", 1)
    torch.testing.assert_close(logits(artifact), whole(TOKENS).logits)


def test_a_pad_token_beyond_the_embeddings(llama, pristine, accepted):
    with edited_json(llama / "config.json") as config:
        config["pad_token_id"] = 512
    facts, artifact = accepted(llama, "none")
    assert "pad_token_id as 512" in facts.notes[0] and torch.equal(logits(artifact), logits(pristine("llama")))


def test_tokenizer_settings_that_name_files_elsewhere(llama, pristine, accepted):
    with edited_json(llama / "tokenizer_config.json") as settings:
        settings |= {"vocab_file": "../vocab.json", "fast_tokenizer_files": ["../tokenizer.4.0.0.json"]}
        settings |= {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    _, artifact = accepted(llama)
    assert "../" not in (artifact / "tokenizer_config.json").read_text()
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (artifact, pristine("llama")))
    assert ours("hello there").input_ids == theirs("hello there").input_ids


def test_a_chat_template_in_its_own_file(llama, accepted):
    (llama / "chat_template.jinja").write_text("[INST] {{ messages[0].content }} [/INST]")
    facts, artifact = accepted(llama)
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained(artifact).apply_chat_template(chat, tokenize=False) == "[INST] hi [/INST]"
    assert "[INST]" in facts.control_tokens


def test_vocab_json_without_tokenizer_json(llama, accepted):
    original = Tokenizer.from_file(str(llama / "tokenizer.json"))
    original.model.save(str(llama))
    (llama / "tokenizer.json").unlink()
    with edited_json(llama / "tokenizer_config.json") as settings:
        settings["tokenizer_class"] = "GPT2Tokenizer"
    facts, artifact = accepted(llama)
    assert AutoTokenizer.from_pretrained(artifact)("hello there").input_ids == original.encode("hello there").ids
    assert "<|im_start|>" in facts.control_tokens


def test_tokenizer_model_without_tokenizer_json(llama, accepted):
    text = iter(["the river runs through the forest and the city"] * 20)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text, model_writer=(model := io.BytesIO()), vocab_size=40, model_type="bpe", minloglevel=2
    )
    (llama / "tokenizer.json").unlink()
    (llama / "tokenizer.model").write_bytes(model.getvalue())
    (llama / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    (llama / "added_tokens.json").write_text(json.dumps({"<|im_end|>": 40}))
    facts, artifact = accepted(llama)
    tokenizer = AutoTokenizer.from_pretrained(artifact)
    assert tokenizer.decode(tokenizer("the river").input_ids, skip_special_tokens=True) == "the river"
    assert facts.control_tokens == ("</s>", "<s>", "<|im_end|>")


def test_gemma_3s_image_token_just_past_its_embeddings(llama, accepted):
    with edited_json(llama / "tokenizer_config.json") as settings:
        size = len(AutoTokenizer.from_pretrained(llama))
        names = [*(f"<unused{n}>" for n in range(512 - size)), "<image_soft_token>"]
        settings["added_tokens_decoder"] = {size + n: {"content": name} for n, name in enumerate(names)}
    assert len(AutoTokenizer.from_pretrained(accepted(llama)[1])) == 513
