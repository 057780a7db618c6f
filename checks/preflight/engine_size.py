"""Sizes a shared engine. It gets room for other windows and for adapters where that costs no larger serving class."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from checks.preflight import memory
from checks.preflight.memory_fit import FitFinder
from quantize.architectures.families import UNMERGED_LORA, built_in_class
from submission.facts import ModelFacts
from submission.gpus import GpuNeed
from submission.platform import Platform
from submission.settings.engines import ADAPTERS_PER_BATCH, EngineConfig, EngineSettings
from submission.settings.placement import ServingClass
from submission.settings.serving import MAX_SEQUENCES, SMALL_REWARD_PARAMETERS
from submission.spec import Profile

# An engine's context is the longest of these that fits. The first is what the default limits let a submission ask for.
_CONTEXTS = (8192 + 512, 4096 + 512, 2048 + 512)
_REWARD_ROW_TOKENS = EngineConfig.model_fields["reward_row_tokens"].default
# On a GPU, a small reward model's batch holds this many of its longest rows, and so several requests' candidates.
_REWARD_BATCH_ROWS = 4
# On this machine's GPUs, an engine's KV cache is sized for `serving.vllm.concurrency` requests of this size.
_TYPICAL_REQUEST = {"max_input_tokens": 2048, "best_of": 8, "max_output_tokens": 64}
# A LoRA of every linear layer has about this many values for each rank, layer and unit of hidden size.
_ADAPTER_VALUES = 22
# An engine's memory for adapters is engines.adapter_memory_mib divided by the first of these that makes it fit.
_ADAPTER_MEMORY_DIVISORS = (1, 4, 16)
_ADAPTABLE = {built_in_class(family, reward=False) for family in UNMERGED_LORA}


@dataclass(frozen=True)
class EngineSize:
    # None on this machine's CPU.
    serving_class: str | None
    config: EngineConfig


@dataclass(frozen=True)
class EngineSizer:
    """`finder` has the facts of the weights that the engine loads. `adapter_bytes` is an unmerged LoRA's size, or 0."""

    finder: FitFinder
    adapter_bytes: int

    def choose(self, serving_class: str | None) -> EngineSize | None:
        """Starts from the class that the submission alone would need. Only a LoRA may find no size."""
        finder = self.finder
        classes: list[str | None] = [serving_class]
        if serving_class and self.adapter_bytes:
            classes = [each.name for each in finder.usable_classes()]
        with_gpus = {each.name for each in finder.usable_classes() if each.gpus}
        sizes = (EngineSize(name, config) for name in classes for config in self._configs(name in with_gpus))
        if found := next(filter(self.fits, sizes), None):
            return found
        params = finder.spec.generation_params
        own = self.config(self._needed_tokens, params.reward_max_token_input, adapter_mib=0)
        own = own.model_copy(update={"max_sequences": self._sequence_limits()[-1]})
        return None if self.adapter_bytes else EngineSize(serving_class, own)

    def fits(self, size: EngineSize) -> bool:
        """Returns whether an engine of this size can serve the submission."""
        config, params = size.config, self.finder.spec.generation_params
        has_reward_room = not self.finder.reward or config.reward_row_tokens >= params.reward_max_token_input
        largest_adapter = config.sharing.max_adapter_bytes if config.sharing.max_adapter_rank else 0
        has_adapter_room = self.adapter_bytes <= largest_adapter
        if not (config.context >= self._needed_tokens and has_reward_room and has_adapter_room):
            return False
        if option := self._class_of(size):
            return self._has_memory(option, config)
        return size.serving_class is None and not self.finder.usable_classes()

    def gpu_need(self, size: EngineSize) -> GpuNeed | None:
        """Returns what the engine needs of this machine's GPUs, or None if it does not run on them."""
        finder, config = self.finder, size.config
        if not (finder.platform.is_local and (option := self._class_of(size))):
            return None
        # An engine here does not get a whole GPU, so vLLM has no minimum share of one.
        shared = option.model_copy(update={"gpu_memory_gib": 0})

        def estimate(changes: dict[str, int]) -> memory.MemoryEstimate:
            spec = finder.with_params(changes).spec
            return memory.estimate_per_gpu(shared, finder.model, finder.reward, spec, finder.platform.serving)

        estimates = list(map(estimate, self._largest_requests(config)))
        fixed = max(each.total - each.kv_cache for each in estimates) + self._reserved_for_adapters(config, option)
        least = max(each.kv_cache for each in estimates) + self._reserved_for_states(config, option)
        full_load = config.serving.vllm.concurrency * estimate(_TYPICAL_REQUEST).kv_cache
        # With at most half of a GPU, the engine leaves room for the one that will replace it.
        offered = memory.capacity(option, config.serving) // option.gpus
        room = offered // 2 if fixed + least <= offered // 2 else offered
        wanted = min(full_load, room - fixed) if config.serving.starts_vllm else 0
        return GpuNeed(count=option.gpus, fixed=fixed, least_cache=least, wanted_cache=max(least, wanted))

    def adapter_allowances(self) -> list[int]:
        """Returns the amounts of memory, in MiB, that the engine may have for adapters. The last is always 0."""
        platform = self.finder.platform
        obstacle = adapter_obstacle(platform, self.finder.spec.profile)
        if obstacle or not platform.engines.max_adapter_rank or not _takes_adapters(self.finder.model):
            return [0]
        return [*(-(-platform.engines.adapter_memory_mib // each) for each in _ADAPTER_MEMORY_DIVISORS), 0]

    def config(self, context: int, reward_tokens: int, adapter_mib: int) -> EngineConfig:
        platform = self.finder.platform
        # Which submissions are dedicated, and limits that do not apply, must not tell two engines apart.
        if adapter_mib:
            sharing = platform.engines.model_copy(update={"dedicated": (), "adapter_memory_mib": adapter_mib})
        else:
            sharing = EngineSettings(max_adapter_rank=0, max_share=platform.engines.max_share)
        reward = (
            dict.fromkeys(("reward_batch_tokens", "reward_row_tokens"), reward_tokens) if self.finder.reward else {}
        )
        return EngineConfig(context=context, sharing=sharing, serving=platform.serving.for_engine()).model_copy(
            update=reward
        )

    @property
    def _needed_tokens(self) -> int:
        params = self.finder.spec.generation_params
        return params.max_input_tokens + params.max_output_tokens

    def _configs(self, has_gpus: bool) -> Iterator[EngineConfig]:
        """Yields configs, the roomiest first. They do not vary with the submission unless it needs more."""
        model, needed = self.finder.model, self._needed_tokens
        # Beyond one of these limits the model is run in a slower way, or differently, or not at all.
        limits = [n for n in (model.context, model.stated_context, model.native_context, model.shared_context) if n]
        ladder = [each for each in _CONTEXTS if each >= needed] or [_power_of_two(needed)]
        contexts = [min([each, *(limit for limit in limits if limit >= needed)]) for each in (*ladder, needed)]
        row_tokens = max(_REWARD_ROW_TOKENS, _power_of_two(self.finder.spec.generation_params.reward_max_token_input))
        batches: list[dict[str, int]] = [{}]
        if (reward := self.finder.reward) and reward.parameters <= SMALL_REWARD_PARAMETERS and has_gpus:
            batches.insert(0, {"reward_batch_tokens": _REWARD_BATCH_ROWS * row_tokens})
        choices = product(self.adapter_allowances(), self._sequence_limits(), contexts, batches)
        for adapter_mib, sequences, context, batch in choices:
            yield self.config(context, row_tokens, adapter_mib).model_copy(update={"max_sequences": sequences, **batch})

    def _sequence_limits(self) -> list[int | None]:
        """Returns the limits on vLLM's batch to try. A model with recurrent layers needs memory for each sequence."""
        if self.finder.platform.serving.starts_vllm and memory.recurrent_block_bytes(self.finder.model):
            return [MAX_SEQUENCES >> halvings for halvings in range(MAX_SEQUENCES.bit_length())]
        return [None]

    def _class_of(self, size: EngineSize) -> ServingClass | None:
        return next((each for each in self.finder.usable_classes() if each.name == size.serving_class), None)

    def _largest_requests(self, config: EngineConfig) -> list[dict[str, int]]:
        """Returns the submission's own request and, since vLLM needs room for it, one of the whole context."""
        own = {"reward_max_token_input": -(-config.reward_batch_tokens // self.finder.spec.generation_params.best_of)}
        longest = {"max_input_tokens": config.context, "max_output_tokens": 1, "best_of": 1}
        longest["reward_max_token_input"] = config.reward_batch_tokens
        return [own, longest] if self.finder.platform.serving.starts_vllm else [own]

    def _has_memory(self, option: ServingClass, config: EngineConfig) -> bool:
        reserved = self._reserved_for_adapters(config, option) + self._reserved_for_states(config, option)
        shortages = (self.finder.with_params(changes).shortage(option) for changes in self._largest_requests(config))
        return max(shortages) + reserved <= 0

    def _reserved_for_states(self, config: EngineConfig, option: ServingClass) -> int:
        return (config.max_sequences or 0) * memory.recurrent_block_bytes(self.finder.model) // max(1, option.gpus)

    def _reserved_for_adapters(self, config: EngineConfig, option: ServingClass) -> int:
        model, sharing = self.finder.model, config.sharing
        values = (
            sharing.max_adapter_rank
            * _ADAPTER_VALUES
            * model.layers
            * (model.hidden_size or model.heads * model.head_size)
        )
        if option.gpus and config.serving.starts_vllm:  # the rest wait in the pod's memory
            return 2 * values * min(ADAPTERS_PER_BATCH, sharing.max_adapters)
        # On a CPU, torch holds them in float32.
        return (1 if option.gpus else 2) * min(2 * values * sharing.max_adapters, sharing.adapter_memory_bytes)


def adapter_obstacle(platform: Platform, profile: Profile) -> str | None:
    """Returns the reason, if the platform's engines cannot apply any adapter to weights of this profile."""
    if platform.serving.vllm.url:
        return "the platform uses a server of its own (serving.vllm.url)"
    if platform.serving.starts_vllm and profile == "w8a8" and not platform.has_gpus:
        return "vLLM cannot apply a LoRA to w8a8 weights on a CPU"
    return None


def _takes_adapters(model: ModelFacts) -> bool:
    return model.architecture in _ADAPTABLE and not (model.prequantized or model.needs_transformers)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
