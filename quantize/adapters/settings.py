"""adapter_config.json."""

import math
import re
from dataclasses import dataclass
from typing import Any

from quantize.documents import parse_settings, read_files
from quantize.tensors import shown
from storage.source import Source
from submission.errors import RefusedError
from submission.sources import ADAPTER_CONFIG

MERGE_IT = "Call merge_and_unload(), and submit the result."

# With any of these, the merged weight is not the base's plus a product of two matrices, or there is none.
_UNMERGEABLE = (
    *("layer_replication", "alora_invocation_tokens", "trainable_token_indices", "lora_bias", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "megatron_config"),
)
# The other ways to start an adapter also change its base, in a way that is not saved.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT takes a pattern as a regular expression. One with a repeated group or many wildcards could match for hours.
_COSTLY = re.compile(r"\)[*+{]|([*+{].*){4}|([?|].*){65}|\)\?.*\)\?.*\)\?|(\(.*){5}")
_LONGEST_PATTERN = 300


@dataclass(frozen=True)
class Settings:
    label: str
    document: dict[str, Any]

    @classmethod
    def read(cls, source: Source) -> "Settings":
        data = read_files(source, (ADAPTER_CONFIG,))[ADAPTER_CONFIG]
        settings = cls(source.label, parse_settings(source.label, ADAPTER_CONFIG, data))
        settings._check()
        return settings

    def scale(self, module: str, rank: int) -> float:
        """What the product of a module's matrices, which have this rank, is multiplied by."""
        if (expected := self._number("r", "rank_pattern", module)) != rank:
            raise self.refusal(
                f"gives {shown(module)} the rank {expected:g}, but its matrices have {rank}. Save both again"
            )
        alpha = self._number("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.document.get("use_rslora") else rank)

    def saves_whole(self, module: str) -> bool:
        """Whether the adapter has its own copy of a module, which is then tied to no other."""
        listed = self.document.get("modules_to_save")
        return isinstance(listed, list) and any(isinstance(name, str) and module.endswith(name) for name in listed)

    def refusal(self, text: str) -> RefusedError:
        return RefusedError(f"{self.label}: {ADAPTER_CONFIG} {text}.")

    def _check(self) -> None:
        if (kind := self.document.get("peft_type")) != "LORA":
            raise self.refusal(f"has the peft_type {shown(kind)}, and only LORA can be merged. {MERGE_IT[:-1]}")
        if used := [key for key in _UNMERGEABLE if self.document.get(key)]:
            raise self.refusal(f"sets {used[0]}, which cannot be merged here. {MERGE_IT[:-1]}")
        if (start := self.document.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise self.refusal(
                f"has init_lora_weights {shown(start)}, which changes the base model. Save it as a plain LoRA "
                "(path_initial_model_for_weight_conversion), or merge it with merge_and_unload()"
            )
        for key in ("rank_pattern", "alpha_pattern"):
            patterns = self.document.get(key) or {}
            if not isinstance(patterns, dict):
                raise self.refusal(
                    f"gives {key} as {shown(patterns)}, not as a map from modules to numbers. Correct it"
                )
            for pattern in patterns:
                self._check_pattern(key, pattern)

    def _check_pattern(self, key: str, pattern: str) -> None:
        try:
            is_usable = len(pattern) <= _LONGEST_PATTERN and not _COSTLY.search(pattern) and _compiled(pattern)
        except re.error:
            is_usable = False
        if not is_usable:
            raise self.refusal(f"has {shown(pattern)} in {key}, which is no simple pattern. Name the modules plainly")

    def _number(self, key: str, patterns_key: str, module: str) -> float:
        patterns = self.document.get(patterns_key) or {}
        # A plain name can match only where the module's name ends with its last word, which spares compiling most.
        likely = (p for p in patterns if not re.fullmatch(r"[\w.]+", p) or module.endswith(p.rpartition(".")[2]))
        match = next((pattern for pattern in likely if _compiled(pattern).match(module)), None)
        value = self.document.get(key, 8) if match is None else patterns[match]
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise self.refusal(
                f"gives {key if match is None else patterns_key} as {shown(value)}, not a number. Correct it"
            )
        return float(value)


def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")
