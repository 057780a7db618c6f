"""Derives an `Architecture` by building the model on torch's meta device. This runs in the introspection worker."""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from pydantic import TypeAdapter
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from quantize.architectures.description import LAYER, MAX_EXPERTS, Architecture, FusedView, Slot
from quantize.architectures.dry_run import check_buffers, dry_run
from quantize.architectures.families import KEY_ALIASES, SHARED_WITH_WRAPPER
from quantize.architectures.hf_config import attention_kwargs, inference_config
from quantize.architectures.llama4 import unfuse_experts
from quantize.architectures.value_checks import check_numbers, check_rotary_tables, remedy_for
from quantize.architectures.vllm import stays_unquantized
from quantize.formats.tensors import brief
from quantize.introspection.errors import UnknownModelTypeError, refuse_on_error
from submission.errors import RefusedError
from submission.settings.serving import SMALL_REWARD_PARAMETERS
from submission.spec import Role

_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("max_position_embeddings", "num_local_experts", "num_labels", "kv_lora_rank", "qk_rope_head_dim"),
)
_DTYPES = {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8", "bool": "BOOL", "float8_e4m3fn": "F8_E4M3"}


def answer(document: dict[str, Any], role: Role, compressed: dict[str, Any] | None, unfused: bool) -> Any:
    """Returns the `Architecture` as JSON. `unfused` requests a slot for each expert of a Llama 4."""
    transformers.logging.set_verbosity_error()
    mapping = "MODEL_FOR_CAUSAL_LM_MAPPING" if role == "model" else "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    classes, remedy = getattr(transformers, mapping), remedy_for(document)
    with refuse_on_error("transformers cannot read config.json", remedy):
        served, config = _served_config(document, role, classes)
        check_numbers(config)
        cls = classes[type(config)]
        # A multimodal classifier is served whole, but its sizes are those of its language model.
        sizes = _sizes(config.get_text_config()) | _sizes(config)
        pad = getattr(config, "pad_token_id", None)
        if isinstance(pad, int) and pad >= sizes.get("vocab_size", math.inf):
            served, config.pad_token_id = served | {"pad_token_id": pad}, None
        if sizes.get("num_local_experts", 0) * sizes.get("num_hidden_layers", 0) > MAX_EXPERTS:
            raise RefusedError(f"config.json describes more than {MAX_EXPERTS:,} experts in all. Correct it.")
    with refuse_on_error(f"transformers cannot make a {cls.__name__} from config.json", remedy):
        with torch.device("meta"):
            model = cls._from_config(config, dtype=torch.bfloat16, **attention_kwargs(config)).eval()
        check_buffers(model)
        check_rotary_tables(model)
        architecture = _architecture(model, role, sizes, unfused)
    if not architecture.embedding:
        raise RefusedError(
            f"config.json describes a {cls.__name__}, which has no embeddings of tokens. Submit another."
        )
    # A small reward model is served in fp32, and some families run only in fp32. Experts are tried only in bf16.
    if role == "reward" and model.num_parameters() <= SMALL_REWARD_PARAMETERS and "num_local_experts" not in sizes:
        model.float()
    with refuse_on_error(f"the {cls.__name__} that config.json describes cannot run", remedy):
        cache = dry_run(model, role)
    if compressed:
        from quantize.architectures.compressed import compressed_slots

        architecture = replace(architecture, slots=compressed_slots(architecture, model, compressed))
    served, wrapped = served | {"architectures": [cls.__name__]}, served["model_type"] != document["model_type"]
    architecture = replace(architecture, cache=cache, sizes=sizes, document=served, wrapped=wrapped)
    encoded = TypeAdapter(Architecture).dump_python(architecture, mode="json", exclude_defaults=True)
    # pydantic would write null for infinity, which is the usual time_step_limit of Mamba layers.
    return encoded | {"document": served}


def _served_config(document: dict[str, Any], role: Role, classes: Any) -> tuple[dict[str, Any], Any]:
    """Returns the config of the model, or of the language model inside it, as a dict and as an object."""
    name = document.get("model_type")
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        raise UnknownModelTypeError(
            f"config.json has model_type {brief(name)}, an architecture that transformers {transformers.__version__} "
            "does not know. Submit a model that it has built in."
        )
    config = inference_config(document)
    if role == "model" and (text := getattr(config, "text_config", None)) is not None:
        outer = {key: value for key in SHARED_WITH_WRAPPER if (value := getattr(config, key, None)) is not None}
        document = json.loads(text.to_json_string()) | outer | {"model_type": text.model_type}
        document.pop("auto_map", None)
        config = inference_config(document)
    if type(config) not in classes or (role == "model" and _is_encoder(config)):
        raise UnknownModelTypeError(
            f"config.json has model_type {name}, an architecture that cannot be served as a "
            + ("chat model. Submit a causal language model." if role == "model" else "reward model. Submit another.")
        )
    return document, config


def _is_encoder(config: Any) -> bool:
    """Detects encoders. `is_decoder: false` counts only in a class that also has `add_cross_attention`."""
    is_either = all(hasattr(type(config), key) for key in ("add_cross_attention", "is_decoder"))
    return bool(config.is_encoder_decoder or (is_either and not config.is_decoder))


def _sizes(config: Any) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for key in _SIZES:
        for name in (key, *KEY_ALIASES.get(key, ())):
            value = vars(config).get(config.attribute_map.get(name, name))
            if type(value) is int and value > 0:
                sizes.setdefault(key, value)
    return sizes | {"num_labels": config.num_labels}


class _KeepViews(TorchFunctionMode):
    """Turns `contiguous` and `clone` into no-ops, so that a slice keeps its offset in the original tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (torch.Tensor.contiguous, torch.Tensor.clone) else func(*args, **(kwargs or {}))


def _architecture(model: Any, role: Role, sizes: dict[str, int], unfused: bool) -> Architecture:
    # Each saved tensor is traced to its parameter by its storage, so tied parameters first get storages of their own.
    state = {name: torch.empty_like(tensor) for name, tensor in model.state_dict().items()}
    by_storage = {tensor.untyped_storage()._cdata: name for name, tensor in state.items()}
    with _KeepViews():
        saved = revert_weight_conversion(model, dict(state))
    modules = dict(model.named_modules(remove_duplicate=False))
    tied = {target: source for target, source in (model.all_tied_weights_keys or {}).items() if target in state}
    unquantized = {*tied, *tied.values()}
    optional = list(model._keys_to_ignore_on_load_missing or ())
    slots, names = [], {}
    for name, tensor in saved.items():
        owner = by_storage.get(tensor.untyped_storage()._cdata, "")
        module = modules.get(owner.rpartition(".")[0])
        is_matrix = name.endswith(".weight") and tensor.dim() == 2
        is_expert = bool(owner) and state[owner].dim() == 3 and ".experts." in name
        is_linear = isinstance(module, torch.nn.Linear) and tensor.shape == state[owner].shape
        origin = None
        if owner and owner != name:
            origin = FusedView(owner, tuple(state[owner].shape), tensor.storage_offset(), tensor.stride())
        names[owner] = name
        is_quantizable = is_matrix and (is_expert or is_linear) and owner not in unquantized and LAYER.search(name)
        slot = Slot(
            name,
            tuple(tensor.shape),
            linear=bool(is_quantizable) and not stays_unquantized(name, model.config.model_type),
            origin=origin,
            dtype=_DTYPES.get(str(tensor.dtype).removeprefix("torch.")),
            optional=owner in tied or any(re.search(pattern, owner) for pattern in optional),
            transposed=is_matrix and type(module).__name__ == "Conv1D",
        )
        slots.append(slot)

    def weight_of(wanted: Any) -> str:
        return next((names.get(f"{name}.weight", "") for name, each in modules.items() if each is wanted), "")

    embedding = ""
    with suppress(NotImplementedError):
        embedding = weight_of(model.get_input_embeddings())
    head = weight_of(model.get_output_embeddings())
    is_tied = any(names[target] == head for target in tied) if role == "model" else False
    slots = [replace(slot, optional=False) if slot.name in (embedding, head) else slot for slot in slots]
    slots = list(unfuse_experts(slots)) if unfused else slots
    prefix = embedding.partition(".")[0] + "."
    droppable = (*(model._keys_to_ignore_on_load_unexpected or ()), *_speculative_layers(model.config, sizes))
    ignored = _ignore_list(slots, modules, head)
    return Architecture(tuple(slots), prefix, embedding, head, is_tied, ignored, tuple(sorted(droppable)))


def _speculative_layers(config: Any, sizes: dict[str, int]) -> list[str]:
    """Returns patterns for the multi-token prediction layers that follow the last real layer."""
    layers, more = sizes.get("num_hidden_layers", 0), getattr(config, "num_nextn_predict_layers", None)
    return [rf"\.layers\.{layers + number}\." for number in range(min(more, 8) if type(more) is int else 0)]


def _ignore_list(slots: list[Slot], modules: dict[str, Any], head: str) -> tuple[str, ...]:
    """Returns compressed-tensors' `ignore` list.

    Each module is matched by the shortest suffix that no quantized module has, since vLLM names parent modules
    differently.
    """
    quantized = {name.removesuffix(".weight") for slot in slots if slot.linear for name in _names(slot)}
    parts = [name.split(".") for name in quantized]
    suffixes = {".".join(part[start:]) for part in parts for start in range(len(part))}
    # Some routers and experts are bare tensors in transformers, but Linear layers in vLLM.
    others = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear)} - quantized
    others |= {
        name.removesuffix(".weight")
        for slot in slots
        for name in _names(slot)
        if not slot.linear and len(slot.shape) == 2 and name.endswith(".weight") and LAYER.search(name)
    }
    patterns = {"lm_head", head.removesuffix(".weight")} - {""}
    for name in others - patterns:
        part = name.split(".")
        starts = (start for start in range(len(part) - 1, 0, -1) if not part[start].isdigit())
        suffix = next((text for start in starts if (text := ".".join(part[start:])) not in suffixes), None)
        patterns.add(rf"re:.*\.{re.escape(suffix)}$" if suffix else name)
    if any(len(slot.shape) == 3 and re.search(r"expert|moe", slot.name) for slot in slots):
        patterns.add(r"re:.*\.experts(\..*)?$")
    return tuple(sorted(patterns))


def _names(slot: Slot) -> list[str]:
    return [slot.name, slot.origin.name] if slot.origin else [slot.name]
