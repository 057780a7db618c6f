"""A repo's patterns and texts that would take hours are refused by name. The real child process enforces that."""

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from checks.preflight.template_trial import try_template
from quantize.build import build
from quantize.introspection import client
from submission.chat.sandbox import TemplateError
from submission.errors import RefusedError
from tests.checks.preflight.test_refusals import edit_config, read_facts, with_tensor
from tests.support.checkpoints import edited_json


@pytest.fixture
def real_child(monkeypatch, ask_in_a_child):
    monkeypatch.setattr(client, "run_in_worker", ask_in_a_child)


def set_part(folder, name, part):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("pre_tokenizer", pre_tokenizers.Split(Regex(r"(?:.|.){1,18}\d\d\D\d"), "isolated")),
        slow("pre_tokenizer", pre_tokenizers.Split(Regex(r"(a+)+$"), "isolated")),
        slow("normalizer", normalizers.Replace(Regex(r"(\w+\s?)+$"), "")),
        slow("normalizer", normalizers.Sequence([normalizers.Replace("a", "a" * 100)] * 8)),
        slow("decoder", decoders.Sequence([decoders.Fuse(), decoders.Replace(Regex(r"(.*)*(.*)*\d\D\d"), "")])),
    ],
)
def test_a_tokenizer_that_runs_away(name, part, llama, real_child):
    set_part(llama, name, part)
    with pytest.raises(RefusedError, match=r"its tokenizer (takes too much time|fails on ordinary text)"):
        read_facts(llama)


def test_a_pattern_that_only_the_chat_templates_text_sets_off(llama, real_child):
    set_part(llama, "pre_tokenizer", pre_tokenizers.Split(Regex(r"~(?:~|~){1,18}\d\D\d"), "isolated"))
    backend = (llama / "tokenizer.json").read_text()
    with pytest.raises(RefusedError, match="its tokenizer takes too much time"):
        client.run_query("encoding", "acme/m", tokenizer_json=backend, texts=["~" * 100_000])


@pytest.mark.slow
@pytest.mark.parametrize("key", ["ignore", "targets"])
def test_a_quantization_pattern_that_runs_away(key, llama, tmp_path, real_child):
    build(str(llama), str(source := tmp_path / "quantized"), "w8a16")
    with edited_json(source / "config.json") as document:
        settings = document["quantization_config"]
        (settings if key == "ignore" else settings["config_groups"]["group_0"])[key].insert(0, "re:((.*)*)*!")
    with pytest.raises(RefusedError, match="ignore or targets patterns take too long"):
        read_facts(source)


def test_the_conversations_of_a_template_trial_share_one_budget(monkeypatch):
    monkeypatch.setattr("checks.preflight.template_trial._CPU_SECONDS", 0.2)
    template = "{% for a in range(9) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ messages[-1].content }}"
    with pytest.raises(TemplateError, match="too much time"):
        try_template(template, {}, {}, "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edit_config("tokenizer_config.json", pad_token="a" * 10**6), "a token of 1,000,000 characters"),
        (edit_config("tokenizer_config.json", added_tokens_decoder={"9": {"content": "a" * 5000}}), "a token of 5,000"),
        (edit_config(architectures=["ForA" * 200_000 + "\n"]), "has no head that can be served"),
        (edit_config(num_labels=10**9), "gives num_labels as 1000000000"),
        (edit_config(text_config={"num_hidden_layers": 10**7}), "gives text_config.num_hidden_layers as 10000000"),
    ],
)
def test_a_setting_beyond_its_limit(change, message, llama):
    change(llama)
    with pytest.raises(RefusedError, match=message):
        read_facts(llama)


def test_a_tensor_name_beyond_its_limit(llama):
    with_tensor("a." * 10**5, torch.ones(1))(llama)
    with pytest.raises(RefusedError, match="a tensor name of 200,000 characters"):
        read_facts(llama)
