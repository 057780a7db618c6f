"""Reads and validates adapter_config.json."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from quantize.formats.small_files import parse_settings, read_files
from quantize.formats.tensors import brief
from storage.source import Source
from submission.errors import RefusedError
from submission.sources import ADAPTER_CONFIG

MERGE_IT = "Call merge_and_unload(), and submit the result"

_UNMERGEABLE = {
    "alora_invocation_tokens": "An aLoRA acts only after those tokens, so it has no merged form. Train a plain LoRA",
    "arrow_config": "Arrow chooses among adapters for each token, so it has no merged form. Submit one of them",
    "megatron_config": f"Megatron's layers cannot be merged here. {MERGE_IT}",
}
# These values of init_lora_weights leave the base model unchanged.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# These change the base model using data, randomness or a quantizer, and the adapter does not record how.
_UNREPEATABLE_INITS = re.compile(r"pissa_niter_.*|corda.*|astra.*|loftq|lora_ga")


@dataclass(frozen=True)
class AdapterConfig:
    label: str
    document: dict[str, Any]

    @classmethod
    def read(cls, source: Source) -> "AdapterConfig":
        data = read_files(source, (ADAPTER_CONFIG,))[ADAPTER_CONFIG]
        settings = cls(source.label, parse_settings(source.label, ADAPTER_CONFIG, data))
        settings._validate()
        return settings

    def flag(self, key: str) -> bool:
        return bool(self.document.get(key))

    def names(self, key: str) -> list[str]:
        value = self.document.get(key) or []
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.value_error(key, "a list of names")
        return value

    def patterns(self, key: str) -> dict[str, Any]:
        if not isinstance(patterns := self.document.get(key) or {}, dict):
            raise self.value_error(key, "a map from modules to numbers")
        return patterns

    def number(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise self.refusal(f"gives {key} as {brief(value)}, not a number. Correct it")
        return float(value)

    def integers(self, key: str, value: Any) -> tuple[int, ...]:
        if not isinstance(value, list) or not all(type(number) is int for number in value):
            raise self.value_error(key, "whole numbers")
        return tuple(value)

    @cached_property
    def base_weight_transform(self) -> Literal["pissa", "olora", "kasa"] | None:
        """The method by which PEFT changes each targeted weight before it loads the adapter's matrices."""
        init = str(self.document.get("init_lora_weights")).lower()
        return "pissa" if init == "pissa" else "olora" if init == "olora" else "kasa" if self.is_kasa else None

    @property
    def is_kasa(self) -> bool:
        return self.document.get("kasa_config") is not None

    def groups_experts(self, parameter: str) -> bool:
        """Returns whether Unsloth recorded that each expert's columns of lora_B are adjacent, unlike in PEFT."""
        record: Any = self.document
        for key in ("unsloth_fused_expert_lora", "parameters", parameter, "lora_B_layout"):
            record = record.get(key) if isinstance(record, dict) else None
        layout = record or self.document.get("lora_B_layout") or "rank_major"
        if layout not in ("rank_major", "grouped_by_expert"):
            raise self.refusal(f"has the unknown lora_B_layout {brief(layout)}. Merge the adapter with Unsloth")
        return bool(layout == "grouped_by_expert")

    @property
    def peft_version(self) -> tuple[int, int] | None:
        match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", str(self.document.get("peft_version")))
        return (int(match[1]), int(match[2])) if match else None

    def refusal(self, text: str) -> RefusedError:
        return RefusedError(f"{self.label}: {ADAPTER_CONFIG} {text}.")

    def value_error(self, key: str, wanted: str) -> RefusedError:
        return self.refusal(f"gives {key} as {brief(self.document.get(key))}, not as {wanted}. Correct it")

    def weights_error(self, text: str) -> RefusedError:
        return RefusedError(f"{self.label}: the adapter {text}.")

    def _validate(self) -> None:
        if (kind := self.document.get("peft_type")) != "LORA":
            raise self.refusal(f"has the peft_type {brief(kind)}, and only LORA can be merged. {MERGE_IT}")
        for key, reason in _UNMERGEABLE.items():
            if self.flag(key):
                raise self.refusal(f"sets {key}. {reason}")
        init = self.document.get("init_lora_weights")
        if init in (True, False, None):
            return
        if _UNREPEATABLE_INITS.fullmatch(str(init)):
            raise self.refusal(
                f"has init_lora_weights {brief(init)}, which changes the base model in a way that cannot be repeated. "
                "Save it as a plain LoRA (path_initial_model_for_weight_conversion), or call merge_and_unload() on "
                "the trained model and submit the result"
            )
        if str(init).lower() not in (*_PLAIN_INITS, "pissa", "olora"):
            raise self.refusal(f"has the unknown init_lora_weights {brief(init)}. {MERGE_IT}")
        if self.is_kasa and self.base_weight_transform != "kasa":
            raise self.refusal(f"combines kasa_config with init_lora_weights {brief(init)}. {MERGE_IT}")
