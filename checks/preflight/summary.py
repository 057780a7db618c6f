"""The lines that summarize preflight for the user: the models, their prompt formats and the memory estimate."""

import json
import textwrap

from checks.preflight.memory import format_memory
from quantize.progress import size_text
from submission.facts import ModelFacts, PreflightFindings
from submission.spec import FORMATTER_FIELD, ROLE_NAME, Formatter, Role, Spec


def summary_lines(model: ModelFacts, reward: ModelFacts | None, findings: PreflightFindings) -> list[str]:
    lines = [_describe_model("Model", model), *([_describe_model("Reward model", reward)] if reward else [])]
    parts = f"weights {format_memory(findings.weights_bytes)}, KV cache {format_memory(findings.cache_bytes)}"
    where = f", in serving class {findings.serving_class}" if findings.serving_class else ""
    return [*lines, *findings.prompts, f"Serving memory: about {format_memory(findings.memory_bytes)} ({parts}){where}"]


def describe_prompts(spec: Spec, model: ModelFacts, reward: ModelFacts | None) -> tuple[str, ...]:
    """Says which templates and stop words are used. `spec` must have its defaults resolved."""
    words = ", ".join(json.dumps(word) for word in spec.generation_params.stopping_words)
    stops = f"stop words {textwrap.shorten(words, 200, placeholder=' …')}" if words else "no stop words"
    lines = [f"Prompt: {_describe_formatter(spec.formatter, model, 'model')}; {stops}"]
    if reward:
        lines.append(f"Reward prompt: {_describe_formatter(spec.reward_formatter, reward, 'reward')}")
    return tuple(lines)


def _describe_formatter(formatter: Formatter, facts: ModelFacts, role: Role) -> str:
    name, field = ROLE_NAME[role], FORMATTER_FIELD[role]
    if formatter.chat_template:
        return f"the {name}'s own chat template"
    if formatter.templates != Formatter().templates:
        return f"the five templates of {field}"
    if facts.has_chat_template:
        return f"the five default templates, not the {name}'s chat template ({field}.chat_template: true selects that)"
    reason = f", since the {name} has no chat template" if facts.has_chat_template is False else ""
    return f"the five default templates{reason}"


def _describe_model(title: str, facts: ModelFacts) -> str:
    base = f", merged into {facts.base_repo} at {facts.base_commit[:7]}" if facts.base_commit else ""
    return (
        f"{title}: {facts.architecture} at {facts.commit[:7]}{base}, {_format_count(facts.parameters)} parameters; "
        f"{size_text(facts.source_bytes)} of {facts.prequantized or facts.dtype} "
        f"make an artifact of {size_text(facts.artifact_bytes)}"
    )


def _format_count(number: int) -> str:
    if number >= 10**9:
        return f"{number / 10**9:.1f}B"
    return f"{number / 10**6:.0f}M" if number >= 10**7 else f"{number:,}"
