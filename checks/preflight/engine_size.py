"""Sizes a shared engine. It gets room for other windows and for adapters where that costs no larger serving class."""

from collections.abc import Iterator
from dataclasses import dataclass

from checks.preflight.memory_fit import FitFinder
from quantize.architectures.families import UNMERGED_LORA, built_in_class
from submission.facts import ModelFacts
from submission.platform import Platform
from submission.settings.engines import ADAPTERS_PER_BATCH, EngineConfig, EngineSettings
from submission.settings.placement import ServingClass
from submission.spec import Profile

# An engine's context is the longest of these that fits. The first is what the default limits let a submission ask for.
_CONTEXTS = (8192 + 512, 4096 + 512, 2048 + 512)
_REWARD_BATCH_TOKENS = EngineConfig.model_fields["reward_batch_tokens"].default
# A LoRA of every linear layer has about this many values for each rank, layer and unit of hidden size.
_ADAPTER_VALUES = 22
# An engine's memory for adapters is engines.adapter_memory_mib divided by the first of these that makes it fit.
_ADAPTER_MEMORY_DIVISORS = (1, 4, 16)
_ADAPTABLE = {built_in_class(family, reward=False) for family in UNMERGED_LORA}


@dataclass(frozen=True)
class EngineSize:
    # None on the local target.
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
        sizes = (EngineSize(name, config) for name in classes for config in self._configs())
        if found := next(filter(self.fits, sizes), None):
            return found
        params = finder.spec.generation_params
        own = self.config(self._needed_tokens, params.reward_max_token_input, adapter_mib=0)
        return None if self.adapter_bytes else EngineSize(serving_class, own)

    def fits(self, size: EngineSize) -> bool:
        """Returns whether an engine of this size can serve the submission."""
        config, params = size.config, self.finder.spec.generation_params
        has_reward_room = not self.finder.reward or config.reward_row_tokens >= params.reward_max_token_input
        largest_adapter = config.sharing.max_adapter_bytes if config.sharing.max_adapter_rank else 0
        has_adapter_room = self.adapter_bytes <= largest_adapter
        if not (config.context >= self._needed_tokens and has_reward_room and has_adapter_room):
            return False
        option = next((each for each in self.finder.usable_classes() if each.name == size.serving_class), None)
        return self._has_memory(option, config) if option else size.serving_class is None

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

    def _configs(self) -> Iterator[EngineConfig]:
        """Yields configs, the roomiest first. They do not vary with the submission unless it needs more."""
        model, needed = self.finder.model, self._needed_tokens
        # Beyond one of these limits the model is run in a slower way, or differently, or not at all.
        limits = [n for n in (model.context, model.stated_context, model.native_context, model.shared_context) if n]
        ladder = [each for each in _CONTEXTS if each >= needed] or [_power_of_two(needed)]
        contexts = [min([each, *(limit for limit in limits if limit >= needed)]) for each in (*ladder, needed)]
        reward_tokens = max(
            _REWARD_BATCH_TOKENS, _power_of_two(self.finder.spec.generation_params.reward_max_token_input)
        )
        for adapter_mib in self.adapter_allowances():
            yield from (self.config(context, reward_tokens, adapter_mib) for context in contexts)

    def _has_memory(self, option: ServingClass, config: EngineConfig) -> bool:
        """Checks the submission's own request and, since vLLM needs room for it, one of the whole context."""
        finder, params = self.finder, self.finder.spec.generation_params
        reward = {"reward_max_token_input": -(-config.reward_batch_tokens // params.best_of)}
        requests = [reward]
        if finder.platform.serving.starts_vllm:
            longest = {"max_input_tokens": config.context, "max_output_tokens": 1, "best_of": 1}
            requests.append(longest | {"reward_max_token_input": config.reward_batch_tokens})
        adapters = self._reserved_for_adapters(config, option)
        return all(finder.with_params(changes).shortage(option) + adapters <= 0 for changes in requests)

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
