"""The lines that summarize preflight for the user: the models, their prompt formats and the memory estimate."""

import json
import textwrap

from checks.preflight.memory import format_memory
from quantize.progress import size_text
from submission.facts import ModelFacts
from submission.plan import ArtifactPlan, Plan
from submission.spec import FORMATTER_FIELD, ROLE_NAME, Formatter, Role, Spec


def summary_lines(plan: Plan) -> list[str]:
    findings = plan.findings
    lines = [_describe_model("Reward model" if each.role == "reward" else "Model", each) for each in plan.artifacts]
    if plan.base:
        lines.append(
            f"LoRA: served unmerged, on its base's engine and artifact of {size_text(plan.base.artifact_bytes)}"
        )
    elif findings.merge_reason:
        lines.append(f"LoRA: merged into a copy of its base, because {findings.merge_reason}")
    if plan.shape_name and (plan.platform.spares or plan.platform.serving.starts_vllm):
        lines.append(f"Shape: {plan.shape_name}")
    parts = f"weights {format_memory(findings.weights_bytes)}, KV cache {format_memory(findings.cache_bytes)}"
    place = "in serving class" if plan.serving_class else "on"
    where = f", {place} {findings.serving_class}" if findings.serving_class else ""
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


def _describe_model(title: str, artifact: ArtifactPlan) -> str:
    facts, how = artifact.facts, "applied to" if artifact.unmerged else "merged into"
    base = f", {how} {facts.base_repo} at {facts.base_commit[:7]}" if facts.base_commit else ""
    source = "LoRA matrices" if artifact.unmerged else facts.prequantized or facts.dtype
    return (
        f"{title}: {facts.architecture} at {facts.commit[:7]}{base}, {_format_count(facts.parameters)} parameters; "
        f"{size_text(artifact.source_bytes)} of {source} make an artifact of {size_text(artifact.artifact_bytes)}"
    )


def _format_count(number: int) -> str:
    if number >= 10**9:
        return f"{number / 10**9:.1f}B"
    return f"{number / 10**6:.0f}M" if number >= 10**7 else f"{number:,}"
