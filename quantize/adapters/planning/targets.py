"""Applies PEFT's rules for which modules an adapter's config targets, and with what rank and alpha."""

from collections.abc import Iterable
from functools import cache, cached_property

from quantize.adapters.config import AdapterConfig
from quantize.adapters.planning.base_modules import BaseModules
from quantize.adapters.planning.patterns import match_patterns

# PEFT's targets for a config that names none. For another family, whatever the file holds is taken as the targets.
DEFAULT_TARGETS = {
    **dict.fromkeys(
        ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "opt", "gptj", "stablelm"),
        ("q_proj", "v_proj"),
    ),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), ("c_attn",)),
    **dict.fromkeys(("bloom", "falcon", "gpt_neox"), ("query_key_value",)),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "electra"), ("query", "value")),
}
# transformers 5 fused these families' experts, so PEFT turns their old modules in target_modules into parameters.
CONVERTED_EXPERTS = {
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), ("w1", "w3", "w2")),
    **dict.fromkeys(
        (
            *("afmoe", "beam", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe"),
            *("exaone_moe", "flex_olmo", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "hunyuan_v1_moe"),
            *("longcat_flash", "mellum", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "sarvam_mla", "solar_open"),
        ),
        ("gate_proj", "up_proj", "down_proj"),
    ),
}
CLASSIFIER_MODULES = ("classifier", "score", "pre_classifier")

# PEFT shortens the names in a list of at least this many targets to their suffixes.
_SHORTENED_FROM = 20
_ANY_LAYERS = r"(?<=\.)[^.]*"


def suffixes(name: str) -> list[str]:
    """Returns `a.b.c`, `b.c` and `c` for `a.b.c`."""
    words = name.split(".")
    return [".".join(words[start:]) for start in range(len(words))]


class Targets:
    """The config's choices for `modules` and their parameters. Patterns are matched once, against those names."""

    def __init__(self, settings: AdapterConfig, base: BaseModules, modules: Iterable[str]) -> None:
        self._settings, self._base, self._aliases = settings, base, cache(base.aliases)
        self._old_experts = CONVERTED_EXPERTS.get(base.config.model_type, ())
        is_classifier = settings.document.get("task_type") == "SEQ_CLS"
        self.saved = {*settings.names("modules_to_save"), *(CLASSIFIER_MODULES if is_classifier else ())}
        self._parameters = set(settings.names("target_parameters"))
        self._overrides = {key: list(settings.patterns(key).items()) for key in ("rank_pattern", "alpha_pattern")}
        wanted, excluded = (settings.document.get(key) for key in ("target_modules", "exclude_modules"))
        self._all_linear = isinstance(wanted, str) and wanted.lower() == "all-linear"
        self._is_regex = isinstance(wanted, str) and not self._all_linear
        self._listed = set() if isinstance(wanted, str) else set(settings.names("target_modules"))
        if wanted is None:
            self._listed = set(DEFAULT_TARGETS.get(base.config.model_type, ()))
        self._targets_all = wanted is None and not self._listed and not self._parameters
        self._excluded = set() if isinstance(excluded, str) else set(settings.names("exclude_modules"))
        self._layers = self._chosen_layers()
        by_key = {
            "target_modules": [str(wanted)] if self._is_regex else [],
            "exclude_modules": [excluded] if isinstance(excluded, str) and excluded else [],
            "modules_to_save": sorted(self.saved),
            "layers_pattern": self._layer_patterns() if self._layers else [],
            **{key: [pattern for pattern, _ in pairs] for key, pairs in self._overrides.items()},
        }
        self._matches = match_patterns(settings, by_key, self._names_for(set(modules)))

    def has_module(self, module: str, is_linear: bool = True) -> bool:
        aliases = self._aliases(module)
        if any(map(self._is_excluded, aliases)):
            return False
        if self._targets_all:
            return True
        if self._all_linear:
            is_head = self._base.slot_name(f"{module}.weight") == (self._base.head or "") or module == "score"
            return is_linear and not is_head and (not self._has_many_linears or self._in_layers(aliases))
        if self._is_regex and self._old_experts:
            return module.rpartition(".")[2] in self._matched_leaves and self._in_layers(aliases)
        if self._is_regex:
            return any(name in self._matches["target_modules"] for name in aliases)
        if self._listed.intersection(aliases) and not (self._layers and self._is_shortened):
            return True
        return any(self._listed.intersection(suffixes(name)) for name in aliases) and self._in_layers(aliases)

    def lists_parameter(self, name: str) -> bool:
        return any(not self._parameters.isdisjoint(suffixes(each)) for each in self._aliases(name))

    def has_parameter(self, name: str) -> bool:
        """Returns whether target_parameters lists the name, or PEFT moves it there from target_modules."""
        is_converted = any(not self._converted.isdisjoint(suffixes(each)) for each in self._aliases(name))
        return is_converted or self.lists_parameter(name)

    def saves(self, name: str) -> bool:
        """Returns whether a tensor lies in a module of modules_to_save, under any of its names."""
        return any(map(self._lies_in_saved, self._aliases(name)))

    def must_save(self, name: str) -> bool:
        """Returns whether a tensor is in modules_to_save under all its names, so that every trainer saved it."""
        return all(map(self._lies_in_saved, self._aliases(name)))

    @property
    def names_an_embedding(self) -> bool:
        """True if ensure_weight_tying finds something to tie among the targets."""
        return bool({"embed_tokens", "lm_head"} & {*_leaves(self._listed), *self._matches["target_modules"]})

    def rank_and_alpha(self, name: str, stored_rank: int) -> tuple[float, float]:
        """Returns what the config gives a module or a parameter. PEFT doubles both where it fused two projections."""
        aliases = self._aliases(name)
        is_fused = name.endswith(".gate_up_proj") and any(each.endswith("gate_up_proj") for each in self._converted)
        factor = 2 if is_fused and self.configured("r", aliases, 2) == stored_rank else 1
        return self.configured("r", aliases, factor), self.configured("lora_alpha", aliases, factor)

    def configured(self, key: str, aliases: tuple[str, ...], factor: int = 1) -> float:
        """Returns `r` or `lora_alpha` by the first pattern that matches, or else the general value times `factor`."""
        patterns = "rank_pattern" if key == "r" else "alpha_pattern"
        for name in aliases:
            if (index := self._matches[patterns].get(name)) is not None:
                return self._settings.number(patterns, self._overrides[patterns][index][1])
        return factor * self._settings.number(key, self._settings.document.get(key, 8))

    def _names_for(self, modules: set[str]) -> list[str]:
        names = {"embed_tokens", "lm_head", *modules}
        for module in modules:
            names.update(self._base.parameters(module))
            if module.endswith(".experts"):
                names.update(f"{module}.{leaf}" for leaf in self._old_experts)
        return sorted({spelling for name in names for spelling in self._aliases(name)})

    def _lies_in_saved(self, name: str) -> bool:
        words = name.split(".")
        return any(self.saved.intersection(suffixes(".".join(words[:end]))) for end in range(1, len(words)))

    def _is_excluded(self, name: str) -> bool:
        is_matched = name in self._matches["exclude_modules"] or name in self._matches["modules_to_save"]
        return is_matched or not self._excluded.isdisjoint(suffixes(name))

    def _chosen_layers(self) -> set[int]:
        layers = self._settings.document.get("layers_to_transform")
        layers = [layers] if type(layers) is int else layers or []
        return set(self._settings.integers("layers_to_transform", layers))

    def _layer_patterns(self) -> list[str]:
        given = self._settings.document.get("layers_pattern")
        patterns = [given] if given and isinstance(given, str) else self._settings.names("layers_pattern")
        return patterns or [_ANY_LAYERS]

    def _in_layers(self, aliases: tuple[str, ...]) -> bool:
        return not self._layers or any(self._matches["layers_pattern"].get(name) in self._layers for name in aliases)

    @cached_property
    def _matched_leaves(self) -> set[str]:
        """The last components of the names that match. PEFT puts these in place of a regex when it converts experts."""
        return _leaves(name for name in self._matches["target_modules"] if not self._is_excluded(name))

    @cached_property
    def _converted(self) -> set[str]:
        """The parameters that PEFT makes of the targets that name unfused expert modules."""
        if not self._old_experts:
            return set()
        fused = dict(zip(self._old_experts, ("gate_up_proj", "gate_up_proj", "down_proj"), strict=True))
        fused["gate"] = "gate.weight"
        targets = fused.keys() if self._all_linear else self._matched_leaves if self._is_regex else self._listed
        parts = (target.rpartition(".") for target in targets)
        return {before + dot + fused[leaf] for before, dot, leaf in parts if leaf in fused}

    @cached_property
    def _has_many_linears(self) -> bool:
        """True if PEFT shortens the names that all-linear expands to. Only then does layers_to_transform apply."""
        count = sum(slot.linear or slot.transposed for slot in self._base.architecture.slots)
        return count >= _SHORTENED_FROM or bool(self._old_experts)

    @cached_property
    def _is_shortened(self) -> bool:
        if len(self._listed) < _SHORTENED_FROM:
            return False
        others = (suffixes(module) for module in self._base.modules)
        taken = {suffix for each in others if self._listed.isdisjoint(each) for suffix in each}
        known = self._listed & self._base.modules
        shortest = {next((each for each in reversed(suffixes(name)) if each not in taken), name) for name in known}
        return len(shortest) < len(known)


def _leaves(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}
