"""The options that give the merged model other tensors than its base has: layer_replication and lora_bias."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from quantize.adapters.contents import Contents
from quantize.adapters.settings import MERGE_IT, Settings
from quantize.architectures import architecture_of
from quantize.architectures.config import Config
from quantize.architectures.description import LAYER
from quantize.architectures.families import SPELLINGS
from quantize.matching import Matched, match_tensors
from quantize.tensors import Tensor

_MOST_LAYERS = 1024
# With one of these, what a layer computes depends on its number.
_BY_LAYER_NUMBER = (
    *("use_sliding_window", "scale_attn_by_inverse_layer_idx", "mlp_only_layers", "num_kv_shared_layers"),
    *("first_k_dense_replace", "global_attn_every_n_layers", "no_rope_layer_interval"),
)
# The keys that give a Llama's layers biases, in transformers and in vLLM alike.
_LLAMA_BIASES = {"self_attn": "attention_bias", "mlp": "mlp_bias"}

Configure = Callable[[dict[str, Any]], Config]


def replicate_layers(
    settings: Settings, config: Config, matched: Matched, configure: Configure
) -> tuple[Config, Matched]:
    """Return the model whose layers are those of the base in the order of layer_replication."""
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
    if settings.reduction:
        raise settings.refusal(f"combines layer_replication with {settings.reduction}. {MERGE_IT}")
    keys = [key for key in SPELLINGS["num_hidden_layers"] if key in config.document] or ["num_hidden_layers"]
    changes = dict.fromkeys(keys, len(order)) | {key: value[:1] * len(order) for key, value in lists.items()}
    changed = _reconfigured(config, changes, configure)
    if not changed.is_encoder:
        architecture_of(changed)  # It refuses too many experts before their tensors are listed.
    places = {layer: [place for place, each in enumerate(order) if each == layer] for layer in set(order)}
    stored: dict[str, Tensor] = {}
    for name, tensor in matched.tensors.items():
        if match := LAYER.search(name):
            before, after = name[: match.start(1)], name[match.end(1) :]
            stored |= {f"{before}{place}{after}": tensor for place in places.get(int(match[1]), ())}
        else:
            stored[name] = tensor
    return changed, _rematched(changed, stored, matched)


def add_biases(
    settings: Settings, contents: Contents, config: Config, matched: Matched, configure: Configure
) -> tuple[Config, Matched, dict[str, Tensor]]:
    """Give a Llama the biases that lora_bias trained. The last result has an empty start for each new one."""
    words = {word for layer in contents.layers if "B.bias" in layer.parts for word in layer.module.split(".")}
    keys = [key for block, key in _LLAMA_BIASES.items() if block in words and not config.flag(key)]
    if not (settings.flag("lora_bias") and config.model_type == "llama" and keys):
        return config, matched, {}
    changed = _reconfigured(config, dict.fromkeys(keys, True), configure)
    biases = {
        slot.name: replace(matched.tensors[slot.name.removesuffix("bias") + "weight"], shape=slot.shape, strides=None)
        for slot in architecture_of(changed).slots
        if slot.name.endswith(".bias") and slot.name not in matched.tensors
    }
    starts = {name: replace(tensor, shape=(0,)) for name, tensor in biases.items()}
    return changed, _rematched(changed, matched.tensors | biases, matched), starts


def _layer_order(settings: Settings, count: int) -> list[int]:
    ranges = settings.document.get("layer_replication") or []
    if not isinstance(ranges, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in ranges):
        raise settings.wrong_type("layer_replication", "a list of [start, end] pairs")
    order: list[int] = []
    for start, end in (settings.integers("layer_replication", pair) for pair in ranges):
        if not 0 <= start <= end <= count:
            raise settings.refusal(
                f"has [{start}, {end}] in layer_replication, but the base has {count} layers. Check that it is the "
                "model that the adapter was trained on"
            )
        if len(order := [*order, *range(start, end)]) > _MOST_LAYERS:
            raise settings.refusal(f"makes more than {_MOST_LAYERS:,} layers with layer_replication. Use fewer")
    return order


def _has_uneven_layers(config: Config, lists: list[list[Any]]) -> bool:
    if any(each != values[0] for values in lists for each in values) or any(map(config.flag, _BY_LAYER_NUMBER)):
        return True
    if config.listed:
        alternates = config.model_type in ("gemma2", "gemma3_text") and "layer_types" not in config.document
        return alternates or config.document.get("decoder_sparse_step", 1) != 1
    return len(config.described.cache) > 1


def _reconfigured(config: Config, changes: dict[str, Any], configure: Configure) -> Config:
    changed = configure(config.document | changes)
    changed.notes, changed.multimodal = config.notes, config.multimodal
    return changed


def _rematched(config: Config, stored: dict[str, Tensor], earlier: Matched) -> Matched:
    return replace(match_tensors(config, stored), notes=earlier.notes)
