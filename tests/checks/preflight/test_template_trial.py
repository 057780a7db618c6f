"""A submission's chat template is tried before anything is built."""

import pytest

from components.planning.planner import Planner
from submission.errors import RefusedError
from submission.platform import Platform
from submission.spec import Spec
from tests.cli.chat_templates import CHATML, EARLY_PHI_3, FAMILIES, THINKING


@pytest.fixture
def plan_with_template(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("SLIPWAY_CACHE", str(tmp_path / "cache"))

    def plan(template, arguments=None, **params):
        (llama / "chat_template.jinja").write_text(template)
        formatter = {"chat_template": True, "chat_template_kwargs": arguments or {}}
        return Planner(Platform()).plan(Spec(model_repo=str(llama), formatter=formatter, generation_params=params), "a")

    return plan


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("thinking", "early-phi-3")])
def test_the_usual_ones_pass_without_a_word(plan_with_template, family):
    assert plan_with_template(FAMILIES[family][0]).findings.warnings == ()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "has no chat template"),
        ("{% for", "cannot be rendered: unexpected"),
        ("Hello.", "leaves out the newest message"),
        (
            "{{ raise_exception('too long') if messages | length > 50 or messages[0].content | length > 999 }}"
            + CHATML,
            "too long",
        ),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "too much time or memory"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ 9 ** (9 ** 99) }}", "too much time or memory"),
        ("{{ 'x' * 10**7 }}" + CHATML, "writes more than"),
        ("{# " + "x" * 2**18 + " #}" + CHATML, "the limit is 262,144"),
        ("{{ 'a long preamble ' * 999 }}" + CHATML, r"tokens for a message of one letter.*Raise max_input_tokens"),
    ],
    ids=range(10),
)
def test_one_that_cannot_serve_is_refused(plan_with_template, template, message):
    with pytest.raises(RefusedError, match=message):
        plan_with_template(template)


def test_it_is_tried_with_the_submissions_arguments(plan_with_template):
    assert "reasons before it replies" in plan_with_template(THINKING).findings.warnings[0]
    assert plan_with_template(THINKING, {"enable_thinking": False}).findings.warnings == ()
    assert plan_with_template(THINKING, max_output_tokens=512).findings.warnings == ()


def test_one_that_drops_the_memory_is_warned_of(plan_with_template):
    assert "never sees the memory" in plan_with_template(EARLY_PHI_3).findings.warnings[0]


def test_only_a_plan_that_uses_it_has_the_later_format(plan_with_template, llama):
    assert plan_with_template(CHATML, stopping_words=[]).oldest_format == 3
    assert plan_with_template(CHATML).oldest_format == 4, "an earlier release would give it a stop word"
    plain = Planner(Platform()).plan(Spec(model_repo=str(llama), formatter={}), "a")
    assert plain.oldest_format == 2 and "chat_template" not in plain.predictor.model_dump_json()
