"""transformers' own description of a config: its model, built on the meta device. This runs in the child process."""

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

from quantize.architectures.description import LAYER, MOST_EXPERTS, Architecture, Origin, Slot
from quantize.architectures.families import SPELLINGS
from quantize.architectures.llama4 import experts_apart
from quantize.architectures.loading import attention_for, settled_config
from quantize.architectures.numbers import check_numbers, check_rotary_tables, remedy_for
from quantize.architectures.trial import check_buffers, try_out
from quantize.architectures.vllm import stays_unquantized
from quantize.reference.blame import blamed
from quantize.tensors import shown
from submission.errors import RefusedError
from submission.settings.serving import SMALL_REWARD_PARAMETERS
from submission.spec import Role

_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("max_position_embeddings", "num_local_experts", "num_labels", "kv_lora_rank", "qk_rope_head_dim"),
)
_OF_THE_WRAPPER = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
_DTYPES = {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8", "bool": "BOOL", "float8_e4m3fn": "F8_E4M3"}


def answer(document: dict[str, Any], role: Role, compressed: dict[str, Any] | None, apart: bool) -> Any:
    """An `Architecture`, as JSON. `apart` asks for a Llama 4's experts one by one."""
    transformers.logging.set_verbosity_error()
    mapping = "MODEL_FOR_CAUSAL_LM_MAPPING" if role == "model" else "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    classes, remedy = getattr(transformers, mapping), remedy_for(document)
    with blamed("transformers cannot read config.json", remedy):
        served, config = _served(document, role, classes)
        check_numbers(config)
        kind = classes[type(config)]
        # A classifier keeps its wrapper, but its sizes are those of its language model.
        sizes = _sizes(config.get_text_config()) | _sizes(config)
        pad = getattr(config, "pad_token_id", None)
        if isinstance(pad, int) and pad >= sizes.get("vocab_size", math.inf):
            served, config.pad_token_id = served | {"pad_token_id": pad}, None
        if sizes.get("num_local_experts", 0) * sizes.get("num_hidden_layers", 0) > MOST_EXPERTS:
            raise RefusedError(f"config.json describes more than {MOST_EXPERTS:,} experts in all. Correct it.")
    with blamed(f"transformers cannot make a {kind.__name__} from config.json", remedy):
        with torch.device("meta"):
            model = kind._from_config(config, dtype=torch.bfloat16, **attention_for(config)).eval()
        check_buffers(model)
        check_rotary_tables(model)
        architecture = _architecture(model, role, sizes, apart)
    if not architecture.embedding:
        raise RefusedError(
            f"config.json describes a {kind.__name__}, which has no embeddings of tokens. Submit another."
        )
    # A small reward model is served in fp32, which is all that some families run in. Experts are tried only in bf16.
    if role == "reward" and model.num_parameters() <= SMALL_REWARD_PARAMETERS and "num_local_experts" not in sizes:
        model.float()
    with blamed(f"the {kind.__name__} that config.json describes cannot run", remedy):
        cache = try_out(model, role)
    if compressed:
        from quantize.architectures.compressed import as_compressed

        architecture = replace(architecture, slots=as_compressed(architecture, model, compressed))
    served, wrapped = served | {"architectures": [kind.__name__]}, served["model_type"] != document["model_type"]
    architecture = replace(architecture, cache=cache, sizes=sizes, document=served, wrapped=wrapped)
    # pydantic would write null for infinity, which is the usual time_step_limit of Mamba layers.
    return TypeAdapter(Architecture).dump_python(architecture, mode="json", exclude_defaults=True) | {
        "document": served
    }


def _served(document: dict[str, Any], role: Role, classes: Any) -> tuple[dict[str, Any], Any]:
    """The document and the config of the model, or of the language model inside it."""
    name = document.get("model_type")
    if not isinstance(name, str) or name not in transformers.CONFIG_MAPPING:
        raise RefusedError(
            f"config.json has model_type {shown(name)}, an architecture that transformers {transformers.__version__} "
            "does not know. Submit a model that it has built in."
        )
    config = settled_config(document)
    if role == "model" and (text := getattr(config, "text_config", None)) is not None:
        outer = {key: value for key in _OF_THE_WRAPPER if (value := getattr(config, key, None)) is not None}
        document = json.loads(text.to_json_string()) | outer | {"model_type": text.model_type}
        document.pop("auto_map", None)
        config = settled_config(document)
    if type(config) not in classes or (role == "model" and _encodes(config)):
        raise RefusedError(
            f"config.json has model_type {name}, an architecture that cannot be served as a "
            + ("chat model. Submit a causal language model." if role == "model" else "reward model. Submit another.")
        )
    return document, config


def _encodes(config: Any) -> bool:
    """Some decoders carry a meaningless `is_decoder: false`. Encoders that can also decode know of cross attention."""
    is_either = all(hasattr(type(config), key) for key in ("add_cross_attention", "is_decoder"))
    return bool(config.is_encoder_decoder or (is_either and not config.is_decoder))


def _sizes(config: Any) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for key in _SIZES:
        for name in (key, *SPELLINGS.get(key, ())):
            value = vars(config).get(config.attribute_map.get(name, name))
            if type(value) is int and value > 0:
                sizes.setdefault(key, value)
    return sizes | {"num_labels": config.num_labels}


class _KeepingViews(TorchFunctionMode):
    """Under it, what is cut from a tensor still says where in that tensor it lies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (torch.Tensor.contiguous, torch.Tensor.clone) else func(*args, **(kwargs or {}))


def _architecture(model: Any, role: Role, sizes: dict[str, int], apart: bool) -> Architecture:
    # Tied tensors share their storage, by which each view is traced.
    running = {name: torch.empty_like(tensor) for name, tensor in model.state_dict().items()}
    by_storage = {tensor.untyped_storage()._cdata: name for name, tensor in running.items()}
    with _KeepingViews():
        saved = revert_weight_conversion(model, dict(running))
    modules = dict(model.named_modules(remove_duplicate=False))
    tied = {target: source for target, source in (model.all_tied_weights_keys or {}).items() if target in running}
    unquantized = {*tied, *tied.values()}
    optional = list(model._keys_to_ignore_on_load_missing or ())
    slots, names = [], {}
    for name, tensor in saved.items():
        whole = by_storage.get(tensor.untyped_storage()._cdata, "")
        module = modules.get(whole.rpartition(".")[0])
        is_matrix = name.endswith(".weight") and tensor.dim() == 2
        is_expert = bool(whole) and running[whole].dim() == 3 and ".experts." in name
        is_linear = isinstance(module, torch.nn.Linear) and tensor.shape == running[whole].shape
        place = Origin(whole, tuple(running[whole].shape), tensor.storage_offset(), tensor.stride()) if whole else None
        names[whole] = name
        slots.append(
            Slot(
                name,
                tuple(tensor.shape),
                linear=is_matrix
                and (is_expert or is_linear)
                and whole not in unquantized
                and bool(LAYER.search(name))
                and not stays_unquantized(name, model.config.model_type),
                origin=None if whole == name else place,
                dtype=dtype_name(tensor),
                optional=whole in tied or any(re.search(pattern, whole) for pattern in optional),
                transposed=is_matrix and type(module).__name__ == "Conv1D",
            )
        )

    def weight_of(wanted: Any) -> str:
        return next((names.get(f"{name}.weight", "") for name, each in modules.items() if each is wanted), "")

    embedding = ""
    with suppress(NotImplementedError):
        embedding = weight_of(model.get_input_embeddings())
    head = weight_of(model.get_output_embeddings())
    is_tied = any(names[target] == head for target in tied) if role == "model" else False
    slots = [replace(slot, optional=False) if slot.name in (embedding, head) else slot for slot in slots]
    slots = list(experts_apart(slots)) if apart else slots
    prefix = embedding.partition(".")[0] + "."
    droppable = (*(model._keys_to_ignore_on_load_unexpected or ()), *_speculative(model.config, sizes))
    ignored = _ignored(slots, modules, head)
    return Architecture(tuple(slots), prefix, embedding, head, is_tied, ignored, tuple(sorted(droppable)))


def dtype_name(tensor: torch.Tensor) -> str | None:
    return _DTYPES.get(str(tensor.dtype).removeprefix("torch."))


def _speculative(config: Any, sizes: dict[str, int]) -> list[str]:
    """The layers after the last, which only guess at further tokens."""
    layers, more = sizes.get("num_hidden_layers", 0), getattr(config, "num_nextn_predict_layers", None)
    return [rf"\.layers\.{layers + number}\." for number in range(min(more, 8) if type(more) is int else 0)]


def _ignored(slots: list[Slot], modules: dict[str, Any], head: str) -> tuple[str, ...]:
    """Each by the shortest ending that no quantized module has, since vLLM names those above it in its own way."""
    quantized = {name.removesuffix(".weight") for slot in slots if slot.linear for name in _names(slot)}
    parts = [name.split(".") for name in quantized]
    endings = {".".join(part[start:]) for part in parts for start in range(len(part))}
    # vLLM makes Linear layers of routers, and of experts, that are bare tensors to transformers.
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
        ending = next((text for start in starts if (text := ".".join(part[start:])) not in endings), None)
        patterns.add(rf"re:.*\.{re.escape(ending)}$" if ending else name)
    if any(len(slot.shape) == 3 and re.search(r"expert|moe", slot.name) for slot in slots):
        patterns.add(r"re:.*\.experts(\..*)?$")
    return tuple(sorted(patterns))


def _names(slot: Slot) -> list[str]:
    return [slot.name, slot.origin.name] if slot.origin else [slot.name]
