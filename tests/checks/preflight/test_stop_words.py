import pytest

from checks.preflight.stop_words import infer_stop_words
from submission.chat.sandbox import TemplateError
from tests.cli.chat_templates import CHATML, FAMILIES

STOP_WORDS = {
    "chatml": ("<|im_end|>", "<|im_start|>"),
    "thinking": ("<|im_end|>", "<|im_start|>"),
    "llama-3": ("<|eot_id|>", "<|start_header_id|>"),
    "llama-2": ("</s>", "<s>"),
    "mistral": ("</s>", "[INST]"),
    "gemma-2": ("<end_of_turn>", "<start_of_turn>"),
    "gemma-3": ("<end_of_turn>", "<start_of_turn>"),
    "phi-3": ("<|end|>", "<|user|>"),
    "early-phi-3": ("<|end|>", "<|user|>"),
    "plain": ("\n### User:",),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stop_words_of_each_family(family):
    assert infer_stop_words(*FAMILIES[family]) == STOP_WORDS[family]


def test_braces_in_a_templates_own_text_do_not_lose_its_stop_words():
    assert infer_stop_words("{persona}" + CHATML, {}) == STOP_WORDS["chatml"]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for i in range(99999) %}many words{% endfor %}", "writes more than 132,... characters"),
        ("{{ messages[-1].content }}", "each message"),
        ("{{ 'x' * (messages | length * 2 ** 28) }}", "too much time or memory"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "too much time or memory"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(template, words, monkeypatch):
    monkeypatch.setattr("checks.preflight.stop_words._CPU_SECONDS", 2)
    with pytest.raises(TemplateError, match=words):
        infer_stop_words(template, {})
