"""Where a submission fits: on this machine, or in which of a cluster's serving classes."""

from dataclasses import dataclass

from checks.preflight import memory, splitting
from checks.preflight.memory import Need, gib
from submission.facts import ModelFacts
from submission.platform import Platform
from submission.settings.placement import ServingClass
from submission.spec import Spec

# With any of these the operator lays the model out, in a way that is not known here.
_LAYOUT_OPTIONS = (
    *("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"),
    *("--data-parallel-size", "-dp", "--enable-expert-parallel", "-ep"),
)


@dataclass(frozen=True)
class Fit:
    need: Need
    serving_class: str | None = None
    # Why it fits nowhere.
    problem: str | None = None


@dataclass(frozen=True)
class Fitting:
    spec: Spec
    platform: Platform
    model: ModelFacts
    reward: ModelFacts | None

    def on_this_machine(self) -> Fit:
        need, there = self._need(0, memory.has_native_kernels()), memory.machine_memory()
        if need.total <= there:
            return Fit(need)
        # The embedded engine widens 4-bit weights, so a smaller profile is no remedy here.
        remedy = _remedy(need, there, "a cluster")
        return Fit(need, problem=f"{_needs(need)}, and this machine has {gib(there)}. {remedy}")

    def on_a_cluster(self) -> Fit:
        classes = sorted(self.platform.serving_classes, key=lambda option: (option.gpus, option.capacity_bytes))
        roomy = [option for option in classes if self._shortage(option) <= 0]
        if chosen := next((option for option in roomy if not self._obstacle(option)), None):
            return Fit(self._need(self._gpus(chosen)), chosen.name)
        nearest = roomy[0] if roomy else min(classes, key=self._shortage)
        return Fit(self._need(self._gpus(nearest)), problem=(self._unfit if roomy else self._too_small)(nearest))

    def _gpus(self, option: ServingClass) -> int:
        return memory.usable_gpus(option, self.platform.serving)

    def _need(self, gpus: int, kernels: bool = False) -> Need:
        """What a node's processor can run is not known here, so on a cluster the kernels are not counted on."""
        return memory.need(self.model, self.reward, self.spec, self.platform.serving, gpus, kernels)

    def _each(self, option: ServingClass) -> tuple[Need, int]:
        """What each of its GPUs must hold, and can. Without GPUs, the same of the pod."""
        serving = self.platform.serving
        need = memory.need_of_each(option, self.model, self.reward, self.spec, serving)
        return need, memory.capacity(option, serving) // max(1, self._gpus(option))

    def _shortage(self, option: ServingClass) -> int:
        need, there = self._each(option)
        return need.total - there

    def _obstacle(self, option: ServingClass) -> str | None:
        serving = self.platform.serving
        if not (option.gpus and serving.starts_vllm):
            return None
        gpus = 1 if serving.vllm.is_given(*_LAYOUT_OPTIONS) else option.gpus
        return splitting.kernel_obstacle(self.model, self.spec.profile) or splitting.obstacle(self.model, gpus)

    def _unfit(self, option: ServingClass) -> str:
        found = f"the serving class {option.name} has the memory for it, but {self._obstacle(option)}."
        if splitting.kernel_obstacle(self.model, self.spec.profile):
            choose = "Submit the original, and choose" if self.model.prequantized else "Choose"
            return f"{found} {choose} the profile fp8 or none."
        gpus = max(count for count in range(1, option.gpus) if memory.splits_across(self.model, count))
        ask = f"the platform's operator for a serving class with {'one GPU' if gpus == 1 else f'{gpus} GPUs'}"
        if not self.model.prequantized and memory.splits_across(splitting.without_groups(self.model), option.gpus):
            profile = "w8a16" if self.spec.profile == "w4a16" else "fp8"
            return f"{found} Choose the profile {profile}, which has no groups, or ask {ask} that can hold it."
        return f"{found} Ask {ask} that can hold it."

    def _too_small(self, option: ServingClass) -> str:
        (need, there), gpus = self._each(option), self._gpus(option)
        found = f"{_needs(need, gpus)}, and the serving class that comes nearest, {option.name}, offers {gib(there)}."
        if self.reward and gpus > 1:
            found += " The reward model is not split, and vLLM leaves its room free on every GPU."
        can_shrink = self.spec.profile != "w4a16" and not self.model.prequantized and self.platform.serving.starts_vllm
        other = "the profile w4a16" if can_shrink else "a larger serving class"
        return f"{found} {_remedy(need, there, f'a smaller reward model, or {other}' if self.reward else other)}"


def _needs(need: Need, gpus: int = 0) -> str:
    where = f" on each of {gpus} GPUs" if gpus > 1 else ""
    parts = f"weights {gib(need.weights)}, KV cache {gib(need.cache)}"
    return f"serving it needs about {gib(need.total)} of memory{where} ({parts})"


def _remedy(need: Need, there: int, other: str) -> str:
    if need.total - need.cache < there:
        return f"Lower best_of, max_input_tokens or max_output_tokens, or use {other}."
    return f"Use a smaller model, or {other}."
