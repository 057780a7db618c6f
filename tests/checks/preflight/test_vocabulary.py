"""A token that has no embedding is read as text, or refused where prompts cannot do without it."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, processors
from transformers import AutoTokenizer

from checks.preflight import try_chat_template
from serving.artifacts.tokenizer_files import load_tokenizer
from serving.engines.replies import ReplyParser
from submission.errors import RefusedError
from submission.prompts.tagged_text import TaggedText
from tests.support.checkpoints import edited_json


@pytest.fixture
def full_vocabulary(pristine, tmp_path):
    """A checkpoint whose tokenizer uses every row of its embeddings."""
    size = len(AutoTokenizer.from_pretrained(pristine("llama")))
    return shutil.copytree(pristine("llama", vocab_size=size), tmp_path / "full")


def add_special(folder, **tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens(tokens)
    tokenizer.save_pretrained(folder)


def name_only(folder):
    with edited_json(folder / "tokenizer_config.json") as settings:
        settings["pad_token"] = "<|new|>"


def add_as_a_word(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|new|>"])
    tokenizer.save_pretrained(folder)


def pad_everywhere(folder):
    add_special(folder, pad_token="<|new|>")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id("<|new|>"), pad_token="<|new|>", length=32)
    tokenizer.save(str(folder / "tokenizer.json"))
    with edited_json(folder / "config.json") as config:
        config["pad_token_id"] = config["vocab_size"]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda folder: add_special(folder, pad_token="<|new|>"), id="pad"),
        pytest.param(lambda folder: add_special(folder, eos_token="<|new|>", unk_token="[UNK]"), id="eos and unk"),
        pytest.param(lambda folder: add_special(folder, extra_special_tokens=["<|new|>"]), id="extra"),
        name_only,
        add_as_a_word,
        pad_everywhere,
    ],
)
def test_an_added_token_with_no_embedding_is_spelt_as_the_base_model_would(change, full_vocabulary, accepted):
    text = "the <|new|> river<|new|>"
    expected = AutoTokenizer.from_pretrained(full_vocabulary)(text).input_ids
    change(full_vocabulary)
    facts, artifact = accepted(full_vocabulary)
    assert "<|new|>" in facts.notes[-1] and "<|new|>" not in facts.control_tokens
    tokenizer = load_tokenizer(artifact)
    assert (
        tokenizer.encode(TaggedText.untrusted(text)).ids == tokenizer.encode(TaggedText.trusted(text)).ids == expected
    )
    # vLLM refuses a stop token that it has no embedding for.
    assert ReplyParser(tokenizer, ["<|"], ()).stop_tokens() == [0, 1, 2]


@pytest.mark.parametrize("single", ["<s> $A", "$A <s>"])
def test_a_token_that_frames_every_text_needs_an_embedding(single, llama, accepted):
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 128000)])
    tokenizer.save(str(llama / "tokenizer.json"))
    with pytest.raises(RefusedError, match=r"adds to every text the token <s> \(id 128,000\).* only 512 rows"):
        accepted(llama)
    with pytest.raises(RefusedError, match="adds the token id 128,000 to every text"):
        load_tokenizer(llama, add_closing_tokens=True)


def test_the_token_for_unknown_characters_needs_an_embedding(llama, accepted):
    vocabulary = {f"w{number}": number for number in range(512)} | {"[UNK]": 512}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.save(str(llama / "tokenizer.json"))
    with pytest.raises(RefusedError, match=r"reads ordinary text as the token \[UNK\] \(id 512\)"):
        accepted(llama)


def test_a_chat_template_that_writes_a_token_with_no_embedding_is_refused(full_vocabulary, accepted, tmp_path):
    add_special(full_vocabulary, extra_special_tokens=["<|new|>"])
    (full_vocabulary / "chat_template.jinja").write_text("{% for m in messages %}<|new|>{{ m.content }}{% endfor %}")
    facts, _ = accepted(full_vocabulary)
    with pytest.raises(RefusedError, match=r"chat template writes the token <\|new\|>.* resize_token_embeddings"):
        try_chat_template(str(full_vocabulary), facts, {}, role="model", token=None, cache=tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"max_new_tokens": -1}, "max_new_tokens"), ({"eos_token_id": "</s>"}, "eos_token_id"), ({"top_p": 0.5}, None)],
)
def test_a_generation_config_that_vllm_cannot_load_is_an_obstacle_to_vllm(settings, cause, llama, accepted):
    (llama / "generation_config.json").write_text(json.dumps(settings))
    obstacle = accepted(llama)[0].vllm_obstacle
    assert cause in obstacle if cause else obstacle is None
