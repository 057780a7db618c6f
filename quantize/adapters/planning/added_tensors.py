"""Applies the two options that add tensors to the base model: layer_replication and lora_bias."""

from dataclasses import replace
from typing import Any

from quantize.adapters.config import MERGE_IT, AdapterConfig
from quantize.adapters.contents import AdapterTensors
from quantize.architectures import architecture_of
from quantize.architectures.config import ModelConfig
from quantize.architectures.description import LAYER, MAX_LAYERS
from quantize.architectures.families import KEY_ALIASES
from quantize.architectures.matching import MatchedTensors, match_tensors
from quantize.formats.tensors import Tensor

# If config.json sets one of these, what a layer computes depends on its index.
_BY_LAYER_NUMBER = (
    *("use_sliding_window", "scale_attn_by_inverse_layer_idx", "mlp_only_layers", "num_kv_shared_layers"),
    *("first_k_dense_replace", "global_attn_every_n_layers", "no_rope_layer_interval"),
)
# The keys that give a Llama's layers biases, in transformers and in vLLM alike.
_LLAMA_BIASES = {"self_attn": "attention_bias", "mlp": "mlp_bias"}


def replicate_layers(
    settings: AdapterConfig, config: ModelConfig, matched: MatchedTensors
) -> tuple[ModelConfig, MatchedTensors]:
    """Returns the config and tensors of the model whose layers follow the order in layer_replication."""
    count = config.size("num_hidden_layers")
    if not (order := _layer_order(settings, count)):
        return config, matched
    lists = {key: value for key, value in config.document.items() if isinstance(value, list) and len(value) == count}
    lists = {key: value for key, value in lists.items() if "layer" in key}
    if _has_uneven_layers(config, list(lists.values())):
        raise settings.refusal(
            f"sets layer_replication, but the layers of this {config.model_type} are not all alike, so PEFT's copies "
            "of them would not be the layers that a config describes. Train the adapter on a self-merge instead"
        )
    if settings.base_weight_transform:
        raise settings.refusal(f"combines layer_replication with {settings.base_weight_transform}. {MERGE_IT}")
    keys = [key for key in KEY_ALIASES["num_hidden_layers"] if key in config.document] or ["num_hidden_layers"]
    changes = dict.fromkeys(keys, len(order)) | {key: value[:1] * len(order) for key, value in lists.items()}
    changed = config.updated(changes)
    if not changed.is_encoder:
        architecture_of(changed)  # Refuses too many experts before their tensors are listed.
    positions = {layer: [position for position, each in enumerate(order) if each == layer] for layer in set(order)}
    stored: dict[str, Tensor] = {}
    for name, tensor in matched.tensors.items():
        if match := LAYER.search(name):
            before, after = name[: match.start(1)], name[match.end(1) :]
            stored |= {f"{before}{position}{after}": tensor for position in positions.get(int(match[1]), ())}
        else:
            stored[name] = tensor
    return changed, replace(match_tensors(changed, stored), notes=matched.notes)


def add_biases(
    settings: AdapterConfig, contents: AdapterTensors, config: ModelConfig, matched: MatchedTensors
) -> tuple[ModelConfig, MatchedTensors, dict[str, Tensor]]:
    """Gives a Llama the biases that lora_bias trained. Also returns an empty initial tensor for each new bias."""
    words = {word for layer in contents.layers if "B.bias" in layer.parts for word in layer.module.split(".")}
    keys = [key for block, key in _LLAMA_BIASES.items() if block in words and not config.flag(key)]
    if not (settings.flag("lora_bias") and config.model_type == "llama" and keys):
        return config, matched, {}
    changed = config.updated(dict.fromkeys(keys, True))
    biases = {
        slot.name: replace(matched.tensors[slot.name.removesuffix("bias") + "weight"], shape=slot.shape, strides=None)
        for slot in architecture_of(changed).slots
        if slot.name.endswith(".bias") and slot.name not in matched.tensors
    }
    empty = {name: replace(tensor, shape=(0,)) for name, tensor in biases.items()}
    return changed, replace(match_tensors(changed, matched.tensors | biases), notes=matched.notes), empty


def _layer_order(settings: AdapterConfig, count: int) -> list[int]:
    ranges = settings.document.get("layer_replication") or []
    if not isinstance(ranges, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in ranges):
        raise settings.value_error("layer_replication", "a list of [start, end] pairs")
    order: list[int] = []
    for start, end in (settings.integers("layer_replication", pair) for pair in ranges):
        if not 0 <= start <= end <= count:
            raise settings.refusal(
                f"has [{start}, {end}] in layer_replication, but the base has {count} layers. Check that it is the "
                "model that the adapter was trained on"
            )
        if len(order := [*order, *range(start, end)]) > MAX_LAYERS:
            raise settings.refusal(f"makes more than {MAX_LAYERS:,} layers with layer_replication. Use fewer")
    return order


def _has_uneven_layers(config: ModelConfig, lists: list[list[Any]]) -> bool:
    has_uneven_list = any(each != values[0] for values in lists for each in values)
    if has_uneven_list or any(map(config.document.get, _BY_LAYER_NUMBER)):
        return True
    if config.in_table:
        alternates = config.model_type in ("gemma2", "gemma3_text") and "layer_types" not in config.document
        return alternates or config.document.get("decoder_sparse_step", 1) != 1
    return len(config.introspected.cache) > 1
