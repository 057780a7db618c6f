"""The choice of where a submission fits in memory: on this machine, or in one of a cluster's serving classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from checks.preflight import memory
from checks.preflight.local_gpus import gpu_classes
from checks.preflight.memory import MemoryEstimate, format_memory
from checks.preflight.vllm_constraints import kernel_problem, tensor_parallel_problem, without_quantization_groups
from submission.facts import ModelFacts
from submission.platform import Platform
from submission.settings.placement import ServingClass
from submission.settings.serving import PARALLELISM_OPTIONS
from submission.spec import Spec


@dataclass(frozen=True)
class MemoryFit:
    estimate: MemoryEstimate
    serving_class: str | None = None
    # The reason, if the submission fits nowhere.
    problem: str | None = None


@dataclass(frozen=True)
class FitFinder:
    spec: Spec
    platform: Platform
    model: ModelFacts
    reward: ModelFacts | None

    def find(self) -> MemoryFit:
        return self._in_a_class() if self._classes else self._in_main_memory()

    def _in_main_memory(self) -> MemoryFit:
        needed, offered = self._estimate(0, memory.has_native_kernels()), memory.machine_memory()
        if needed.total <= offered:
            return MemoryFit(needed)
        # The embedded engine unpacks 4-bit weights to 8 bits or more, so a smaller profile would not help here.
        remedy = _remedy(needed, offered, "a cluster")
        return MemoryFit(needed, None, f"{_describe(needed)}, and this machine has {format_memory(offered)}. {remedy}")

    def _in_a_class(self) -> MemoryFit:
        """Chooses the smallest serving class that has the memory and whose GPUs can run the model."""
        large_enough = [option for option in self._classes if self.shortage(option) <= 0]
        if chosen := next((option for option in large_enough if not self._vllm_problem(option)), None):
            return MemoryFit(self._estimate(self._gpus(chosen)), chosen.name)
        nearest = large_enough[0] if large_enough else min(self._classes, key=self.shortage)
        problem = self._explain_vllm_problem(nearest) if large_enough else self._explain_too_small(nearest)
        return MemoryFit(self._estimate(self._gpus(nearest)), problem=problem)

    def usable_classes(self) -> list[ServingClass]:
        """Returns the serving classes whose GPUs can run the model, the smallest first."""
        return [option for option in self._classes if not self._vllm_problem(option)]

    def with_params(self, changes: Mapping[str, int]) -> "FitFinder":
        params = self.spec.generation_params.model_copy(update=changes)
        return replace(self, spec=self.spec.model_copy(update={"generation_params": params}))

    @property
    def _classes(self) -> list[ServingClass]:
        platform = self.platform
        classes = gpu_classes(platform.serving) if platform.is_local else platform.serving_classes
        return sorted(classes, key=lambda option: (option.gpus, option.capacity_bytes))

    def _gpus(self, option: ServingClass) -> int:
        return memory.usable_gpus(option, self.platform.serving)

    def _estimate(self, gpus: int, cpu_kernels: bool = False) -> MemoryEstimate:
        """Estimates the total memory. The native CPU kernels need less, but a cluster's processors may lack them."""
        return memory.estimate(self.model, self.reward, self.spec, self.platform.serving, gpus, cpu_kernels)

    def _per_gpu(self, option: ServingClass) -> tuple[MemoryEstimate, int]:
        """Returns the memory needed and offered on each GPU of the class, or in the pod if it has no GPUs."""
        needed = memory.estimate_per_gpu(option, self.model, self.reward, self.spec, self.platform.serving)
        return needed, memory.capacity(option, self.platform.serving) // max(1, self._gpus(option))

    def shortage(self, option: ServingClass) -> int:
        """Returns the bytes that the class lacks on each GPU, which are negative if it has room to spare."""
        needed, offered = self._per_gpu(option)
        return needed.total - offered

    def _vllm_problem(self, option: ServingClass) -> str | None:
        if not (option.gpus and self.platform.serving.starts_vllm):
            return None
        gpus = 1 if self.platform.serving.vllm.has_argument(*PARALLELISM_OPTIONS) else option.gpus
        return kernel_problem(self.model, self.spec.profile) or tensor_parallel_problem(self.model, gpus)

    def _explain_vllm_problem(self, option: ServingClass) -> str:
        owner = "this machine's" if self.platform.is_local else "the serving class"
        finding = f"{owner} {option.name} has the memory for it, but {self._vllm_problem(option)}."
        if kernel_problem(self.model, self.spec.profile):
            choose = "Submit the original, and choose" if self.model.prequantized else "Choose"
            return f"{finding} {choose} the profile fp8 or none."
        gpus = max(count for count in range(1, option.gpus) if not tensor_parallel_problem(self.model, count))
        place = "a machine" if self.platform.is_local else "a serving class"
        ask = f"the platform's operator for {place} with {'one GPU' if gpus == 1 else f'{gpus} GPUs'}"
        if not self.model.prequantized and not tensor_parallel_problem(
            without_quantization_groups(self.model), option.gpus
        ):
            profile = "w8a16" if self.spec.profile == "w4a16" else "fp8"
            return f"{finding} Choose the profile {profile}, which is not group-wise, or ask {ask} that can hold it."
        return f"{finding} Ask {ask} that can hold it."

    def _explain_too_small(self, option: ServingClass) -> str:
        (needed, offered), gpus = self._per_gpu(option), self._gpus(option)
        is_local = self.platform.is_local
        nearest = (
            f"this machine's {option.name}" if is_local else f"the serving class that comes nearest, {option.name},"
        )
        finding = f"{_describe(needed, gpus)}, and {nearest} offers {format_memory(offered)}."
        if self.reward and gpus > 1:
            finding += " The reward model is not split, but vLLM leaves room for it on every GPU."
        can_shrink = self.spec.profile != "w4a16" and not self.model.prequantized and self.platform.serving.starts_vllm
        other = "the profile w4a16" if can_shrink else "a larger GPU" if is_local else "a larger serving class"
        return f"{finding} {_remedy(needed, offered, f'a smaller reward model, or {other}' if self.reward else other)}"


def _describe(needed: MemoryEstimate, gpus: int = 0) -> str:
    where = f" on each of {gpus} GPUs" if gpus > 1 else ""
    parts = f"weights {format_memory(needed.weights)}, KV cache {format_memory(needed.kv_cache)}"
    return f"serving it needs about {format_memory(needed.total)} of memory{where} ({parts})"


def _remedy(needed: MemoryEstimate, offered: int, alternative: str) -> str:
    if needed.total - needed.kv_cache < offered:
        return f"Lower best_of, max_input_tokens or max_output_tokens, or use {alternative}."
    return f"Use a smaller model, or {alternative}."
