"""The check of a submission against its models' facts and the platform. It needs no network."""

from checks.preflight.control_tokens import unknown_control_tokens
from checks.preflight.memory_fit import FitFinder
from checks.preflight.summary import describe_prompts
from quantize.architectures import vllm
from submission.chat.reasoning import MIN_REASONING_TOKENS
from submission.errors import refuse_if_any
from submission.facts import ModelFacts, PreflightFindings
from submission.platform import Platform
from submission.settings.serving import ServingSettings
from submission.spec import Spec


def check_submission(spec: Spec, platform: Platform, model: ModelFacts, reward: ModelFacts | None) -> PreflightFindings:
    """Returns the memory estimate, serving class and warnings. Raises `RefusedError` if it cannot be served."""
    fit = FitFinder(spec, platform, model, reward).find()
    problems = (_vllm_problem(platform.serving, model), fit.problem)
    refuse_if_any(spec.model_repo, [*_length_problems(spec, platform.serving, model, reward), *filter(None, problems)])
    findings = PreflightFindings(
        memory_bytes=fit.estimate.total,
        weights_bytes=fit.estimate.weights,
        cache_bytes=fit.estimate.kv_cache,
        serving_class=fit.serving_class,
    )
    return with_warnings(findings, spec, model, reward)


def with_warnings(
    findings: PreflightFindings, spec: Spec, model: ModelFacts, reward: ModelFacts | None
) -> PreflightFindings:
    """Returns the findings with fresh warnings and prompt descriptions, which only inform the user."""
    updates = {"warnings": tuple(_warnings(spec, model, reward)), "prompts": describe_prompts(spec, model, reward)}
    return findings.model_copy(update=updates)


def _vllm_problem(serving: ServingSettings, model: ModelFacts) -> str | None:
    """Returns the reason, if vLLM cannot load the model. An operator's own server or `--model-impl` is trusted."""
    if not serving.starts_vllm or serving.vllm.has_argument("--model-impl"):
        return None
    is_uncommon = model.needs_transformers  # not in Slipway's table of common families, all of which vLLM loads
    if is_uncommon and model.architecture not in {*vllm.architectures(), *serving.vllm.architectures}:
        return (
            f"the serving image's vLLM cannot load a {model.architecture}. Submit another architecture or, if the "
            "image has a later vLLM that can, ask the platform's operator to add it to serving.vllm.architectures."
        )
    return model.vllm_obstacle and f"{model.vllm_obstacle}. Only the embedded engine can serve it."


def _length_problems(spec: Spec, serving: ServingSettings, model: ModelFacts, reward: ModelFacts | None) -> list[str]:
    params, problems = spec.generation_params, []
    context, source = model.context, "config.json"
    if model.stated_context and serving.starts_vllm:
        context, source = model.stated_context, "as vLLM reads it from keys such as max_sequence_length in config.json"
    if context and params.max_input_tokens + params.max_output_tokens > context:
        max_input = context - params.max_output_tokens
        remedy = f"Lower max_input_tokens to {max_input:,} or less" if max_input >= 16 else "Lower both"
        problems.append(
            f"generation_params.max_input_tokens ({params.max_input_tokens:,}) and max_output_tokens "
            f"({params.max_output_tokens:,}) together are beyond the model's context of {context:,} tokens "
            f"({source}). {remedy}."
        )
    if model.template and model.template.shortest_prompt > params.max_input_tokens:
        problems.append(
            f"its chat template takes {model.template.shortest_prompt:,} tokens for a message of one letter, and "
            f"generation_params.max_input_tokens is {params.max_input_tokens:,}. Raise max_input_tokens."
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
        notes = (*facts.notes, *(facts.template.notes if facts.template else ()))
        warnings += [f"The {name}: {note}" for note in notes]
        if unknown := unknown_control_tokens(getattr(spec, key), facts):
            own = f" (it has {', '.join(facts.control_tokens[:6])})" if facts.control_tokens else ""
            warnings.append(
                f"{key} uses {', '.join(unknown)}, which the {name}'s tokenizer lacks{own} and will read as plain "
                f"text. Use the templates that the {name} was trained with."
            )
    if model.template and model.template.reasons and spec.generation_params.max_output_tokens < MIN_REASONING_TOKENS:
        warnings.append(
            "The model reasons before it replies, and a candidate that is still reasoning after max_output_tokens "
            f"({spec.generation_params.max_output_tokens}) is empty. Raise max_output_tokens or, if the chat "
            "template allows, set formatter: {chat_template: true, chat_template_kwargs: {enable_thinking: false}}."
        )
    return warnings
