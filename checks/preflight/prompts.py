"""Says in words which prompt and which stop words a submission is served with."""

import json
import textwrap

from submission.facts import ModelFacts
from submission.spec import FORMATTER_FIELD, ROLE_NAME, Formatter, Role, Spec


def describe_prompts(spec: Spec, model: ModelFacts, reward: ModelFacts | None) -> tuple[str, ...]:
    """`spec` has its defaults resolved."""
    words = ", ".join(json.dumps(word) for word in spec.generation_params.stopping_words)
    stops = f"stop words {textwrap.shorten(words, 200, placeholder=' …')}" if words else "no stop words"
    lines = [f"Prompt: {_kind(spec.formatter, model, 'model')}; {stops}"]
    if reward:
        lines.append(f"Reward prompt: {_kind(spec.reward_formatter, reward, 'reward')}")
    return tuple(lines)


def _kind(formatter: Formatter, facts: ModelFacts, role: Role) -> str:
    name, field = ROLE_NAME[role], FORMATTER_FIELD[role]
    if formatter.chat_template:
        return f"the {name}'s own chat template"
    if formatter.templates != Formatter().templates:
        return f"the five templates of {field}"
    if facts.has_chat_template:
        return f"the five default templates, not the {name}'s chat template ({field}.chat_template: true selects that)"
    reason = f", since the {name} has no chat template" if facts.has_chat_template is False else ""
    return f"the five default templates{reason}"
