"""Holds the stored tensors against the config. vLLM does not notice a tensor that a quantized model lacks."""

import re
from dataclasses import dataclass, field

from quantize.architectures import HEAD, Slot, base_prefix, embedding_name, slots
from quantize.config import ENCODERS, Config
from quantize.tensors import FLOATS, Tensor, shown, some
from submission.errors import RefusedError, refuse

# Old releases of transformers saved these, and new ones compute them.
_BUFFER = re.compile(r".*(\.inv_freq|\.(cos|sin)_cached|\.attn\.(masked_)?bias|\.position_ids|\.token_type_ids)")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
_QUANTIZED = re.compile(r".*\.(qweight|qzeros|weight_packed|weight_scale(_inv)?|SCB|absmax|q_weight|trellis|scales)")
_LAYER = re.compile(r"\.(?:layers?|h)\.([0-9]{1,9})\.")


@dataclass
class Matched:
    """The tensors that go into the artifact, under the names that they have there."""

    tensors: dict[str, Tensor]
    embedding: str
    linear: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def match_tensors(config: Config, stored: dict[str, Tensor]) -> Matched:
    kept = {
        name: tensor
        for name, tensor in stored.items()
        if not _BUFFER.fullmatch(name) and not (config.multimodal and _VISION.fullmatch(name))
    }
    _check_not_quantized(config, kept)
    matched = _encoder(config, kept) if config.model_type in ENCODERS else _decoder(config, kept)
    if odd := [name for name, tensor in matched.tensors.items() if tensor.dtype not in FLOATS]:
        raise RefusedError(
            f"{config.label}: {some(odd)} is stored as {matched.tensors[odd[0]].dtype}. If the model is already "
            "quantized, submit the original; weights must be bf16, fp16 or fp32."
        )
    return matched


def _check_not_quantized(config: Config, stored: dict[str, Tensor]) -> None:
    if packed := [name for name in stored if _QUANTIZED.fullmatch(name)]:
        raise RefusedError(
            f"{config.label} is already quantized: it holds {some(packed)}. "
            "Submit the repo with the original bf16, fp16 or fp32 weights."
        )
    if adapters := [name for name in stored if ".lora_" in name]:
        raise RefusedError(
            f"{config.label} holds an adapter that is not merged ({some(adapters)}). "
            "Call merge_and_unload() before saving, and submit the result."
        )


def _decoder(config: Config, stored: dict[str, Tensor]) -> Matched:
    wanted = {slot.name: slot for slot in slots(config)}
    found, embedding = _renamed(config, stored, wanted), embedding_name(config)
    if config.role == "model" and config.flag("tie_word_embeddings"):
        # A tied pair is saved under either name, or both.
        if embedding not in found and HEAD in found:
            found[embedding] = found.pop(HEAD)
        if HEAD not in found:
            del wanted[HEAD]
    elif config.role == "reward":
        found.pop(HEAD, None)
    extra = [name for name in found if name not in wanted]
    missing = [name for name in wanted if name not in found]
    problems = _layer_problems(config, list(found)) or _missing(missing, extra)
    refuse(config.label, problems + _misshapen(found, wanted))
    notes = [f"{some(extra)} is no part of a {config.architecture} with this config, and is left out."] if extra else []
    linear = {name for name, slot in wanted.items() if slot.linear}
    return Matched({name: found[name] for name in wanted}, embedding, linear, notes)


def _renamed(config: Config, stored: dict[str, Tensor], wanted: dict[str, Slot]) -> dict[str, Tensor]:
    """Accepts the names that transformers accepts: those of the bare model, and of Gemma 3's language model."""
    found = {}
    for name, tensor in stored.items():
        short = re.sub(r"^(model\.)?language_model\.", "", name) if config.multimodal else name
        if short not in wanted and base_prefix(config) + short not in stored:
            prefixed = base_prefix(config) + short
            short = prefixed if prefixed in wanted or short.startswith(("layers.", "h.")) else short
        found[short] = tensor
    return found


def _layer_problems(config: Config, names: list[str]) -> list[str]:
    layers = config.size("num_hidden_layers")
    present = {int(match[1]): name for name in names if (match := _LAYER.search(name))}
    if absent := [str(layer) for layer in range(layers) if layer not in present]:
        example = next((f" (such as {shown(_in_layer(n, int(absent[0])))})" for n in present.values()), "")
        return [
            f"config.json describes {layers} layers, but the weights have nothing of layer {some(absent)}{example}. "
            "Upload the missing shards, or correct num_hidden_layers."
        ]
    if max(present) >= layers:
        return [
            f"config.json describes {layers} layers, but the weights go on to {shown(present[max(present)])}. "
            "Correct num_hidden_layers, or the model would be served without its last layers."
        ]
    return []


def _missing(names: list[str], extra: list[str]) -> list[str]:
    if names == [HEAD]:
        return [
            f"it has no head: {HEAD} is missing, and config.json does not tie it to the embeddings. Upload the head, "
            "or set tie_word_embeddings if the model was trained so."
        ]
    if names == ["score.weight"]:
        return ["it has no classifier head: score.weight is missing. Save the whole reward model with save_pretrained."]
    instead = f" (they do hold {some(extra)})" if extra else ""
    return (
        [f"the weights lack {some(names)}{instead}. Save the whole model again with save_pretrained."] if names else []
    )


def _misshapen(found: dict[str, Tensor], wanted: dict[str, Slot]) -> list[str]:
    wrong = [name for name, slot in wanted.items() if name in found and found[name].shape != slot.shape]
    if not wrong:
        return []
    name, more = wrong[0], f"; so it is with {some(wrong[1:])}" if wrong[1:] else ""
    return [
        f"{name} in {shown(found[name].file)} has the shape {list(found[name].shape)}, but config.json calls for "
        f"{list(wanted[name].shape)}{more}. Upload the config.json that belongs to these weights."
    ]


def _encoder(config: Config, stored: dict[str, Tensor]) -> Matched:
    """Encoders differ in many details, so each layer is held against the first, and both ends against the config."""
    prefix = ENCODERS[config.model_type]
    table = "tok_embeddings" if config.model_type == "modernbert" else "word_embeddings"
    embedding, hidden = f"{prefix}.embeddings.{table}.weight", config.size("hidden_size")
    head = "classifier.out_proj.weight" if prefix in ("roberta", "electra") else "classifier.weight"
    wanted = {
        embedding: Slot(embedding, (config.size("vocab_size"), config.size("embedding_size", hidden))),
        head: Slot(head, (config.labels, config.size("pooler_hidden_size", hidden))),
    }
    for name, tensor in stored.items():
        if (match := _LAYER.search(name)) and match[1] == "0":
            twins = (_in_layer(name, layer) for layer in range(config.size("num_hidden_layers")))
            wanted |= {twin: Slot(twin, tensor.shape) for twin in twins}
    problems = _layer_problems(config, list(stored)) or _missing([name for name in wanted if name not in stored], [])
    refuse(config.label, problems + _misshapen(stored, wanted))
    return Matched(stored, embedding)


def _in_layer(name: str, layer: int) -> str:
    return _LAYER.sub(lambda match: match[0].replace(match[1], str(layer)), name, count=1)
