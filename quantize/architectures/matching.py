"""Validates the stored tensors against the config. vLLM does not notice when a quantized model lacks a tensor."""

import math
import re
from dataclasses import dataclass, field

from quantize.architectures import architecture_of
from quantize.architectures.config import ModelConfig
from quantize.architectures.description import HEAD, LAYER, Architecture, Slot
from quantize.architectures.fp8 import fp8_slots
from quantize.architectures.prequantized import SUBMIT_ORIGINAL
from quantize.architectures.table import encoder_slots
from quantize.architectures.tensor_names import NameResolver
from quantize.formats.tensors import FLOATS, Tensor, brief, brief_list
from submission.errors import RefusedError, refuse_if_any

# Old releases of transformers saved these buffers, and new ones compute them.
_BUFFER = re.compile(r".*(\.inv_freq|\.(cos|sin)_cached|\.attn\.(masked_)?bias|\.position_ids|\.token_type_ids)")
_QUANTIZED = re.compile(
    r".*\.(qweight|qzeros|weight_packed|weight_scale(_inv)?|weight_g_idx|SCB|absmax|q_weight|trellis|scales)"
)
# Scales for a quantized KV cache, which an engine may ignore.
_CACHE_SCALE = re.compile(r".*\.(k|v|q|kv)_scale")


@dataclass
class MatchedTensors:
    """The tensors that go into the artifact, under their names in the artifact."""

    tensors: dict[str, Tensor]
    embedding: str
    notes: list[str] = field(default_factory=list)
    # The shape and role that the config gives each tensor. It is empty for an encoder.
    slots: dict[str, Slot] = field(default_factory=dict)
    # None for an encoder.
    architecture: Architecture | None = None


def match_tensors(config: ModelConfig, stored: dict[str, Tensor]) -> MatchedTensors:
    if adapters := [name for name in stored if ".lora_" in name]:
        raise RefusedError(
            f"{config.label} holds an adapter that is not merged ({brief_list(adapters)}). "
            "Call merge_and_unload() before saving, or submit the adapter alone."
        )
    if not config.quantization and (packed := [name for name in stored if _QUANTIZED.fullmatch(name)]):
        raise RefusedError(f"{config.label} is already quantized: it holds {brief_list(packed)}. {SUBMIT_ORIGINAL}.")
    matched = _match_encoder(config, stored) if config.is_encoder else _match_decoder(config, stored)
    _validate_dtypes(config, matched)
    return matched


def _validate_dtypes(config: ModelConfig, matched: MatchedTensors) -> None:
    def wanted(name: str) -> str | None:
        return slot.dtype if (slot := matched.slots.get(name)) else None

    wrong = [
        name
        for name, tensor in matched.tensors.items()
        if tensor.dtype not in {None: FLOATS, "I64": ("I64", "I32")}.get(wanted(name), (wanted(name),))
    ]
    if wrong:
        found = f"{config.label}: {brief_list(wrong)} is stored as {matched.tensors[wrong[0]].dtype}"
        if config.quantization:
            needed = wanted(wrong[0]) or "bf16, fp16 or fp32"
            raise RefusedError(f"{found}, but by its quantization_config must be {needed}. Quantize it again.")
        raise RefusedError(
            f"{found}. If the model is already quantized, submit the original; weights must be bf16, fp16 or fp32."
        )


def _match_decoder(config: ModelConfig, stored: dict[str, Tensor]) -> MatchedTensors:
    architecture = architecture_of(config)
    wanted = {slot.name: slot for slot in architecture.slots}
    found = NameResolver(architecture, config.multimodal).assign(stored)
    found = {name: tensor for name, tensor in found.items() if name in wanted or not _is_droppable(architecture, name)}
    if config.quantization.get("quant_method") == "fp8":
        wanted = fp8_slots(config, wanted, found)
    if config.quantization:
        wanted |= {name: Slot(name, found[name].shape, holds=0) for name in found if _CACHE_SCALE.fullmatch(name)}
    embedding, head = architecture.embedding, architecture.head
    if architecture.tied:
        # A tied pair is saved under either name, or both.
        if embedding in wanted and embedding not in found and head in found:
            found[embedding] = found.pop(head)
        if head not in found:
            wanted.pop(head, None)
    elif config.role == "reward":
        found.pop(HEAD, None)
    wanted = {name: slot for name, slot in wanted.items() if name in found or not slot.optional}
    extra = [name for name in found if name not in wanted]
    missing = [name for name in wanted if name not in found]
    problems = _layer_problems(list(wanted), list(found)) or _missing_problems(missing, extra, head)
    refuse_if_any(config.label, (problems or _extra_problems(extra)) + _shape_problems(found, wanted))
    left_out = f"{brief_list(extra)} is no part of a {config.architecture} with this config, and is left out."
    notes = [left_out] if extra else []
    return MatchedTensors({name: found[name] for name in wanted}, embedding, notes, wanted, architecture)


def _is_droppable(architecture: Architecture, name: str) -> bool:
    return bool(_BUFFER.fullmatch(name)) or any(re.search(pattern, name) for pattern in architecture.droppable)


def _match_encoder(config: ModelConfig, stored: dict[str, Tensor]) -> MatchedTensors:
    kept = {name: tensor for name, tensor in stored.items() if not _BUFFER.fullmatch(name)}
    slots = encoder_slots(config, kept)
    wanted = {slot.name: slot for slot in slots}
    layers = [f"layer.{number}." for number in range(config.size("num_hidden_layers"))]
    missing = [name for name in wanted if name not in kept]
    problems = _layer_problems(layers, list(kept)) or _missing_problems(missing, [], "")
    refuse_if_any(config.label, problems + _shape_problems(kept, wanted))
    return MatchedTensors(kept, slots[0].name)


def _layer_problems(wanted: list[str], names: list[str]) -> list[str]:
    layers = {int(match[1]) for name in wanted if (match := LAYER.search(name))}
    present = {int(match[1]): name for name in names if (match := LAYER.search(name))}
    if absent := [str(layer) for layer in sorted(layers) if layer not in present]:
        like = (LAYER.sub(lambda m: m[0].replace(m[1], absent[0]), name, count=1) for name in present.values())
        example = next((f" (such as {brief(name)})" for name in like), "")
        return [
            f"config.json describes {len(layers)} layers, but the weights have nothing of layer {brief_list(absent)}"
            f"{example}. Upload the missing shards, or correct num_hidden_layers."
        ]
    if layers and max(present) > max(layers):
        return [
            f"config.json describes {len(layers)} layers, but the weights go on to {brief(present[max(present)])}. "
            "Correct num_hidden_layers, or the model would be served without its last layers."
        ]
    return []


def _missing_problems(names: list[str], extra: list[str], head: str) -> list[str]:
    if names == ["score.weight"]:
        return ["it has no classifier head: score.weight is missing. Save the whole reward model with save_pretrained."]
    if names == [head]:
        return [
            f"it has no head: {head} is missing, and config.json does not tie it to the embeddings. Upload the head, "
            "or set tie_word_embeddings if the model was trained so."
        ]
    instead = f" (they do hold {brief_list(extra)})" if extra else ""
    problem = f"the weights lack {brief_list(names)}{instead}. Save the whole model again with save_pretrained."
    return [problem] if names else []


def _extra_problems(extra: list[str]) -> list[str]:
    """Reports extra tensors that belong to a quantized weight, which would be wrong without them."""
    if parts := [name for name in extra if _QUANTIZED.fullmatch(name)]:
        return [f"it holds {brief_list(parts)}, which its quantization_config does not call for. {SUBMIT_ORIGINAL}."]
    return []


def _shape_problems(found: dict[str, Tensor], wanted: dict[str, Slot]) -> list[str]:
    wrong = [
        name
        for name, slot in wanted.items()
        if name in found and found[name].shape != slot.shape and not found[name].elements == math.prod(slot.shape) == 1
    ]
    if not wrong:
        return []
    name, more = wrong[0], f"; the same goes for {brief_list(wrong[1:])}" if wrong[1:] else ""
    return [
        f"{name} in {brief(found[name].file)} has the shape {list(found[name].shape)}, but config.json calls for "
        f"{list(wanted[name].shape)}{more}. Upload the config.json that belongs to these weights."
    ]
