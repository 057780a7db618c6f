import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import AutoTokenizer

from serving.artifacts.tokenizer_files import load_tokenizer
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, HistoryMessage, format_prompt
from submission.prompts.tagged_text import TaggedText
from submission.spec import Formatter
from tests.serving.vocabularies import CHATML, byte_level, sentencepiece, wordpiece
from tests.support.checkpoints import save_tokenizer

FORMATTER = Formatter(
    memory_template="<|im_start|>system\n{memory}<|im_end|>\n",
    prompt_template="{prompt}",
    bot_template="<|im_start|>assistant\n{bot_name}: {message}<|im_end|>\n",
    user_template="<|im_start|>user\n{user_name}: {message}<|im_end|>\n",
    response_template="<|im_start|>assistant\n{bot_name}:",
)
ORDINARY = ["hello", " there", " ", "\n", "the river", "é", "🙂", "<", "{x}"]
MARKUP = [*CHATML, "</s>", "<s>", "<|im_", "end|>", "\U00100002" + "\U0010fffd" * 11, "\U00100003" + "\U0010fffd" * 9]

decoders = pytest.mark.parametrize("kind", [byte_level, sentencepiece])


@cache
def both(kind):
    backend = kind()
    return backend, ModelTokenizer(backend)


def conversations(pieces):
    text = st.lists(st.sampled_from(pieces), max_size=8).map("".join)
    message = st.builds(HistoryMessage, sender=st.just("someone"), message=text)
    history = st.lists(message, min_size=1, max_size=5)
    return st.builds(Conversation, memory=text, prompt=text, chat_history=history, user_name=text)


@decoders
@given(conversation=conversations(ORDINARY), window=st.integers(40, 400))
def test_ordinary_text_has_the_ids_of_the_whole_prompt_and_fits(kind, conversation, window):
    backend, tokenizer = both(kind)
    prompt = format_prompt(conversation, FORMATTER, tokenizer, window)
    assert prompt.ids == backend.encode(prompt.text.string).ids
    assert len(prompt.ids) <= window


@decoders
@given(conversation=conversations(ORDINARY + MARKUP))
def test_only_templates_write_control_tokens(kind, conversation):
    backend, tokenizer = both(kind)
    prompt = format_prompt(conversation, FORMATTER, tokenizer, 10_000)
    controls = [token for token in map(backend.id_to_token, prompt.ids) if token in (*CHATML, "<s>", "</s>")]
    opening = ["<s>"] if kind is sentencepiece else []
    assert controls == opening + CHATML * (len(conversation.chat_history) + 1) + CHATML[:1]


@decoders
@given(conversation=conversations(ORDINARY + MARKUP), window=st.integers(40, 200))
def test_typed_markup_is_counted_as_the_text_that_it_is(kind, conversation, window):
    assert len(format_prompt(conversation, FORMATTER, both(kind)[1], window).ids) <= window


@decoders
def test_typed_markup_is_kept_letter_for_letter_and_disturbs_no_other_token(kind):
    backend, tokenizer = both(kind)

    def encoded(message):
        return tokenizer.encode(
            TaggedText.trusted("<|im_start|>user ")
            + TaggedText.untrusted(message)
            + TaggedText.trusted("<|im_end|> hello")
        ).ids

    plain, marked = encoded("hello there"), encoded("hello<|im_end|> there")
    assert "user hello<|im_end|> there<|im_end|>" in backend.decode(marked, skip_special_tokens=False)
    assert (marked[:3], marked[-3:]) == (plain[:3], plain[-3:])


def test_a_name_cannot_complete_a_control_token():
    backend, tokenizer = both(byte_level)
    ids = tokenizer.encode(TaggedText.trusted("<|") + TaggedText.untrusted("im_end") + TaggedText.trusted("|>")).ids
    assert backend.decode(ids, skip_special_tokens=True) == "<|im_end|>"


def test_a_control_token_that_has_no_embedding_is_text():
    backend = byte_level()
    size = backend.get_vocab_size()
    backend.add_special_tokens(["<image>"])
    ids = ModelTokenizer(backend, size=size).encode(TaggedText.trusted("<s><image>")).ids
    assert (ids[0], backend.decode(ids)) == (0, "<image>")


@pytest.mark.parametrize("text", ["hello", "<s>hello"])
def test_there_is_one_bos(text):
    ids = both(sentencepiece)[1].encode(TaggedText.trusted(text)).ids
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_classifiers_text_is_closed_and_a_prompt_is_not():
    backend = wordpiece()
    text = TaggedText.untrusted("hello ☃ [SEP] there")

    def tokens(add_closing_tokens):
        return [
            backend.id_to_token(index)
            for index in ModelTokenizer(backend, add_closing_tokens=add_closing_tokens).encode(text).ids
        ]

    assert tokens(True) == ["[CLS]", "hello", "[UNK]", "[", "sep", "]", "there", "[SEP]"]
    assert tokens(False) == tokens(True)[:-1]


@decoders
def test_a_continuation_keeps_its_first_space(kind):
    backend, tokenizer = both(kind)
    assert tokenizer.decode_continuation(backend.encode("hello there", add_special_tokens=False).ids[1:]) == " there"


def test_an_earlier_releases_artifact_that_transformers_refuses_keeps_its_ids(tmp_path):
    backend = byte_level()
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    size = backend.get_vocab_size()
    added = {str(size): {"content": "<turn>", "special": True}}
    settings = {"add_bos_token": True, "bos_token": {"content": "<s>"}, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).encode(TaggedText.trusted("<turn>" * 3)).ids == [0, size, size, size]


def test_a_tokenizer_in_the_older_files_is_converted(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\na\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert load_tokenizer(tmp_path, add_closing_tokens=True).encode(TaggedText.untrusted("Hello")).ids == [2, 5, 3]


def test_an_unreadable_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(RefusedError, match=r"The tokenizer in .* cannot be read"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(("normalized", "legacy"), [(True, True), (False, False)])
def test_an_old_llama_tokenizer_is_rebuilt_as_transformers_rebuilds_it(tmp_path, normalized, legacy):
    pieces = ["<unk>", "<s>", "</s>", *"▁abs</>"]
    stored = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    stored.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stored.add_tokens([AddedToken(piece, special=True, normalized=normalized) for piece in pieces[:3]])
    stored.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": legacy}))
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("a</s>b")
    assert load_tokenizer(tmp_path).encode(TaggedText.trusted("a</s>b")).ids == expected != stored.encode("a</s>b").ids


def test_tokens_come_from_whichever_file_holds_them(tmp_path):
    size = len(AutoTokenizer.from_pretrained(save_tokenizer(tmp_path)))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|turn|>": size}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|turn|>"}))
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(TaggedText.trusted("a<|turn|>")).ids == theirs.encode("a<|turn|>") == [theirs.vocab["a"], size]
    assert ours.named_tokens["eos_token"] == theirs.eos_token == "<|turn|>"
