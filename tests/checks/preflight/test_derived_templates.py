import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from checks.preflight.derived_templates import derive_templates
from submission.chat.sandbox import TemplateError
from submission.prompts.prompt import Conversation, write_conversation
from tests.cli.chat_templates import CHATML, FAMILIES

# For each family: the role that carries the memory, and the stop words.
EXPECTED = {
    "chatml": ("system", ("<|im_end|>", "<|im_start|>")),
    "thinking": ("system", ("<|im_end|>", "<|im_start|>")),
    "llama-3": ("system", ("<|eot_id|>", "<|start_header_id|>")),
    "llama-2": ("user", ("</s>", "<s>")),
    "mistral": ("user", ("</s>", "[INST]")),
    "gemma-2": ("user", ("<end_of_turn>", "<start_of_turn>")),
    "gemma-3": ("user", ("<end_of_turn>", "<start_of_turn>")),
    "phi-3": ("system", ("<|end|>", "<|user|>")),
    "early-phi-3": ("user", ("<|end|>", "<|user|>")),
    "plain": ("system", ("\n### User:",)),
}


def render_with_jinja(family, turns):
    template, tokens = FAMILIES[family]
    template = template.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    messages = [{"role": role, "content": content} for role, content in turns]
    compiled = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    return compiled.render(messages=messages, add_generation_prompt=True, enable_thinking=False, **tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_formatter_writes_what_the_chat_template_would(family):
    role, stops = EXPECTED[family]
    derived = derive_templates(*FAMILIES[family])
    chat = [("user", "Hello"), ("assistant", "Good day"), ("user", "What now?")]
    opening = [("system", "Be kind"), ("system", "A garden")] if role == "system" else [("user", "Be kind")]
    if role == "user":
        chat.insert(0, ("assistant", "Welcome"))
    conversation = Conversation(
        memory="Be kind",
        prompt="A garden" if role == "system" else None,
        chat_history=[{"sender": sender, "message": text} for sender, text in chat],
        bot_name="assistant",
    )
    written = write_conversation(conversation, derived.formatter, window=1024)
    assert written.string == render_with_jinja(family, opening + chat)
    assert derived.stopping_words == stops
    assert ("no system turn" in "".join(derived.notes)) is (role == "user")


def test_a_template_that_numbers_its_turns_gets_a_warning():
    template = "{% for m in messages %}<turn{{ loop.index }}>{{ m.content }}</turn>{% endfor %}"
    assert "differently" in derive_templates(template, {}).notes[-1]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for i in range(99999) %}many words{% endfor %}", "writes more than 132,... characters"),
        ("{{ messages[-1].content }}", "each message"),
        ("{persona}" + CHATML, "memory_template that cannot be used"),
        ("{{ 'x' * (messages | length * 2 ** 28) }}", "too much time or memory"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "too much time or memory"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(template, words, monkeypatch):
    monkeypatch.setattr("checks.preflight.derived_templates._CPU_SECONDS", 2)
    with pytest.raises(TemplateError, match=words):
        derive_templates(template, {})
