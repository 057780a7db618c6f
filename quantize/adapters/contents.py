"""Classifies the tensors of an adapter's weights file by their names."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from quantize.adapters.config import AdapterConfig
from quantize.adapters.source import AdapterSource
from quantize.formats.tensors import FLOATS, Tensor, brief
from quantize.formats.weight_files import read_tensors
from submission.errors import RefusedError
from submission.sources import ADAPTER_WEIGHTS

# Matching a name takes time that grows with the square of its dotted parts. Real names have about ten.
_MAX_DEPTH = 32
# torch.compile, FSDP and activation checkpointing insert these anywhere in a name. DDP and TRL add prefixes.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PREFIXES = re.compile(r"(?:(?:module|pretrained_model|base_model\.model)\.)*")
_LORA_PART = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector|diag)(?:\.default)?(?:\.weight|(\.bias))?"
)
_TOKENS = re.compile(r"(.+?)(?:\.base_layer)?\.token_adapter\.trainable_tokens_delta(?:\.default)?")
# The forward pass of a loaded adapter never reads these.
_TRAINING_STATE = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)\b")
_HOLDERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save(?:\.default)?)(?=\.)")

# Where a full tensor lay in the PeftModel: in a plain module, under a LoRA or trainable tokens, in the trained
# copy of a module in modules_to_save, or in the frozen original beside that.
Holder = Literal["module", "base_layer", "modules_to_save", "original_module"]


@dataclass(frozen=True)
class AdapterEntry:
    # The tensor's name in the adapter's file.
    key: str
    tensor: Tensor


@dataclass(frozen=True)
class FullCopy(AdapterEntry):
    """A full copy of one of the model's tensors, as opposed to a low-rank matrix."""

    # The tensor's name in the model, without PEFT's wrappers.
    name: str
    holder: Holder


@dataclass(frozen=True)
class LoraLayer:
    """One of PEFT's LoRA layers. Fused experts have several around one module, and the outermost has depth 0."""

    module: str
    depth: int
    parts: dict[str, AdapterEntry]

    @property
    def keys(self) -> list[str]:
        return [entry.key for entry in self.parts.values()]

    @property
    def is_embedding(self) -> bool:
        return "embedding_A" in self.parts or "embedding_B" in self.parts


@dataclass
class AdapterTensors:
    layers: list[LoraLayer] = field(default_factory=list)
    copies: list[FullCopy] = field(default_factory=list)
    # Trainable tokens, by their module.
    tokens: dict[str, AdapterEntry] = field(default_factory=dict)
    # The keys of all other tensors, such as those of a second adapter.
    others: list[str] = field(default_factory=list)


def read_contents(source: AdapterSource, settings: AdapterConfig) -> AdapterTensors:
    if (file := next((name for name in ADAPTER_WEIGHTS if name in source.files), None)) is None:
        raise RefusedError(f"{source.adapter.label} has no {ADAPTER_WEIGHTS[0]}. Upload it.")
    if not (stored := read_tensors(source, [file])):
        raise settings.weights_error("holds no tensors, so it would change nothing. Save the adapter again")
    contents = AdapterTensors()
    layers: dict[tuple[str, int], dict[str, AdapterEntry]] = defaultdict(dict)
    for key, tensor in stored.items():
        if key.count(".") > _MAX_DEPTH:
            raise settings.weights_error(f"has a tensor over {_MAX_DEPTH} modules deep: {brief(key)}. Save it again")
        name, entry = _strip_wrappers(key), AdapterEntry(key, tensor)
        if match := _LORA_PART.fullmatch(name):
            parts = layers[match[1].replace(".base_layer", ""), match[1].count(".base_layer")]
            if (first := parts.setdefault(match[2] + (match[3] or ""), entry)) is not entry:
                raise duplicate_error(settings, first.key, key)
        elif match := _TOKENS.fullmatch(name):
            contents.tokens[_HOLDERS.sub("", f"{match[1]}.")[:-1]] = entry
        elif _TRAINING_STATE.search(name):
            continue
        elif ".lora_" in name:
            contents.others.append(key)
        else:
            contents.copies.append(FullCopy(key, tensor, _HOLDERS.sub("", name), _holder(name)))
    contents.layers = [LoraLayer(module, depth, parts) for (module, depth), parts in layers.items()]
    return contents


def require_weights(settings: AdapterConfig, entry: AdapterEntry) -> Tensor:
    """Returns the entry's tensor. Raises if it is empty or not floating point."""
    if (dtype := entry.tensor.dtype) not in FLOATS:
        raise settings.weights_error(f"stores {brief(entry.key)} as {dtype}. Save it in bf16, fp16 or fp32")
    if not entry.tensor.elements:
        raise settings.weights_error(
            f"stores {brief(entry.key)} with no values, as DeepSpeed ZeRO-3 and FSDP do unless the weights are "
            "gathered. Gather them, and save it again"
        )
    return entry.tensor


def duplicate_error(settings: AdapterConfig, first: str, second: str) -> RefusedError:
    return settings.weights_error(f"holds one tensor twice, as {brief(first)} and {brief(second)}. Save it again")


def _strip_wrappers(key: str) -> str:
    return _PREFIXES.sub("", ".".join(word for word in key.split(".") if word not in _WRAPPERS), count=1)


def _holder(name: str) -> Holder:
    if ".original_module." in name:
        return "original_module"
    if ".modules_to_save." in name:
        return "modules_to_save"
    return "base_layer" if ".base_layer." in name else "module"
