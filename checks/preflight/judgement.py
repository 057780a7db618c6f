"""What a checkpoint's facts mean for one submission on one platform. It needs no network."""

from checks.preflight import memory
from checks.preflight.control_tokens import unknown_markers
from checks.preflight.memory import GIB, Need
from quantize.progress import size_text
from submission.errors import refuse
from submission.facts import Findings, ModelFacts
from submission.placement import ServingClass
from submission.platform import Platform
from submission.spec import Spec


def judge(spec: Spec, platform: Platform, model: ModelFacts, reward: ModelFacts | None) -> Findings:
    if platform.target == "kubernetes":
        need, serving_class, shortage = _on_a_cluster(spec, platform, model, reward)
    else:
        need, serving_class, shortage = _on_this_machine(spec, platform, model, reward)
    refuse(spec.model_repo, [*_window_problems(spec, model, reward), *filter(None, [shortage])])
    return Findings(
        memory_bytes=need.total,
        weights_bytes=need.weights,
        cache_bytes=need.cache,
        serving_class=serving_class,
        warnings=tuple(_warnings(spec, model, reward)),
    )


def describe(model: ModelFacts, reward: ModelFacts | None, findings: Findings) -> list[str]:
    lines = [_line("Model", model), *([_line("Reward model", reward)] if reward else [])]
    parts = f"weights {_gib(findings.weights_bytes)}, KV cache {_gib(findings.cache_bytes)}"
    where = f", in serving class {findings.serving_class}" if findings.serving_class else ""
    return [*lines, f"Serving memory: about {_gib(findings.memory_bytes)} ({parts}){where}"]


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


def _on_this_machine(
    spec: Spec, platform: Platform, model: ModelFacts, reward: ModelFacts | None
) -> tuple[Need, None, str | None]:
    need = memory.need(model, reward, spec, platform.serving, gpus=0, kernels=memory.has_native_kernels())
    there = memory.machine_memory()
    if need.total <= there:
        return need, None, None
    # The embedded engine widens 4-bit weights, so a smaller profile is no remedy here.
    return need, None, f"{_needs(need)}, and this machine has {_gib(there)}. {_remedy(need, there, 'a cluster')}"


def _on_a_cluster(
    spec: Spec, platform: Platform, model: ModelFacts, reward: ModelFacts | None
) -> tuple[Need, str | None, str | None]:
    serving = platform.serving

    def need_in(serving_class: ServingClass) -> Need:
        # What a node's processor can run is not known here, so the kernels are not counted on.
        return memory.need(model, reward, spec, serving, memory.usable_gpus(serving_class, serving), kernels=False)

    classes = sorted(platform.serving_classes, key=lambda option: (option.gpus, option.capacity_bytes))
    possible = [option for option in classes if memory.splits_across(model, memory.usable_gpus(option, serving))]
    for option in possible:
        if need_in(option).total <= memory.capacity(option, serving):
            return need_in(option), option.name, None
    unsplit = ", ".join(option.name for option in classes if option not in possible)
    heads = (
        f"its {model.heads} attention heads ({model.kv_heads} for keys) cannot be split across the GPUs of {unsplit}"
    )
    if not possible:
        return need_in(classes[0]), None, f"{heads}. Ask the platform's operator for a serving class with one GPU."
    largest = max(possible, key=lambda option: memory.capacity(option, serving))
    need, there = need_in(largest), memory.capacity(largest, serving)
    other = "the profile w4a16" if spec.profile != "w4a16" and serving.engine == "vllm" else "a larger serving class"
    found = f"the largest serving class that can hold it, {largest.name}, offers {_gib(there)}"
    return need, None, f"{_needs(need)}, and {found}{f'; {heads}' if unsplit else ''}. {_remedy(need, there, other)}"


def _needs(need: Need) -> str:
    parts = f"weights {_gib(need.weights)}, KV cache {_gib(need.cache)}"
    return f"serving it needs about {_gib(need.total)} of memory ({parts})"


def _remedy(need: Need, there: int, other: str) -> str:
    if need.total - need.cache < there:
        return f"Lower best_of, max_input_tokens or max_output_tokens, or use {other}."
    return f"Use a smaller model, or {other}."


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


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"
