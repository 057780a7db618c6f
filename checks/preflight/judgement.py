"""What a checkpoint's facts mean for one submission on one platform. It needs no network."""

from checks.preflight.control_tokens import unknown_markers
from checks.preflight.fitting import Fitting
from checks.preflight.memory import gib
from quantize.progress import size_text
from submission.errors import refuse
from submission.facts import Findings, ModelFacts
from submission.platform import Platform
from submission.spec import Spec


def judge(spec: Spec, platform: Platform, model: ModelFacts, reward: ModelFacts | None) -> Findings:
    fitting = Fitting(spec, platform, model, reward)
    fit = fitting.on_a_cluster() if platform.target == "kubernetes" else fitting.on_this_machine()
    refuse(spec.model_repo, [*_window_problems(spec, model, reward), *filter(None, [fit.problem])])
    return Findings(
        memory_bytes=fit.need.total,
        weights_bytes=fit.need.weights,
        cache_bytes=fit.need.cache,
        serving_class=fit.serving_class,
        warnings=tuple(_warnings(spec, model, reward)),
    )


def describe(model: ModelFacts, reward: ModelFacts | None, findings: Findings) -> list[str]:
    lines = [_line("Model", model), *([_line("Reward model", reward)] if reward else [])]
    parts = f"weights {gib(findings.weights_bytes)}, KV cache {gib(findings.cache_bytes)}"
    where = f", in serving class {findings.serving_class}" if findings.serving_class else ""
    return [*lines, f"Serving memory: about {gib(findings.memory_bytes)} ({parts}){where}"]


def _window_problems(spec: Spec, model: ModelFacts, reward: ModelFacts | None) -> list[str]:
    params, problems = spec.generation_params, []
    if model.context and params.max_input_tokens + params.max_output_tokens > model.context:
        room = model.context - params.max_output_tokens
        remedy = f"Lower max_input_tokens to {room:,} or less" if room >= 16 else "Lower both"
        problems.append(
            f"generation_params.max_input_tokens ({params.max_input_tokens:,}) and max_output_tokens "
            f"({params.max_output_tokens:,}) together are beyond the model's context of {model.context:,} tokens "
            f"(config.json). {remedy}."
        )
    if reward and reward.context and params.reward_max_token_input > reward.context:
        problems.append(
            f"generation_params.reward_max_token_input ({params.reward_max_token_input:,}) is beyond the reward "
            f"model's context of {reward.context:,} tokens (config.json). Lower it."
        )
    return problems


def _warnings(spec: Spec, model: ModelFacts, reward: ModelFacts | None) -> list[str]:
    warnings = []
    for key, name, facts in (("formatter", "model", model), ("reward_formatter", "reward model", reward)):
        if facts is None:
            continue
        warnings += [f"The {name}: {note}" for note in facts.notes]
        if markers := unknown_markers(getattr(spec, key), facts):
            own = f" (it has {', '.join(facts.control_tokens[:6])})" if facts.control_tokens else ""
            warnings.append(
                f"{key} uses {', '.join(markers)}, which the {name}'s tokenizer lacks{own} and will read as plain "
                f"text. Use the templates that the {name} was trained with."
            )
    return warnings


def _line(title: str, facts: ModelFacts) -> str:
    return (
        f"{title}: {facts.architecture} at {facts.commit[:7]}, {_count(facts.parameters)} parameters; "
        f"{size_text(facts.source_bytes)} of {facts.dtype} make an artifact of {size_text(facts.artifact_bytes)}"
    )


def _count(number: int) -> str:
    if number >= 10**9:
        return f"{number / 10**9:.1f}B"
    return f"{number / 10**6:.0f}M" if number >= 10**7 else f"{number:,}"
