"""Converts a reward model into a plain sequence classifier when its head is OpenRLHF's or lies in an adapter."""

import re
from dataclasses import replace
from typing import Any

from quantize.adapters.adapter import CLASSIFIER_WEIGHTS, Adapter
from quantize.architectures import architecture_of
from quantize.architectures.config import ModelConfig, class_name
from quantize.architectures.families import DECODERS, ENCODERS
from quantize.architectures.tensor_names import NameResolver
from quantize.formats.tensors import Tensor, brief, brief_list

_CLASSIFIER = "ForSequenceClassification"
# The classes that OpenRLHF makes around a bare model, and its usual names for their head.
_OPENRLHF_CLASSES = ("RewardModel", "LLMForSequenceRegression")
_OPENRLHF_HEADS = ("score", "value_head")
_TWO_LAYERS = ("classifier.dense", "classifier.out_proj")
# Each encoder's class name prefix, and the modules between its last layer and the score.
_ENCODER_HEADS = {
    "bert": ("Bert", ("bert.pooler.dense", "classifier")),
    "roberta": ("Roberta", _TWO_LAYERS),
    "xlm-roberta": ("XLMRoberta", _TWO_LAYERS),
    "electra": ("Electra", _TWO_LAYERS),
    "distilbert": ("DistilBert", ("pre_classifier", "classifier")),
    "deberta-v2": ("DebertaV2", ("pooler.dense", "classifier")),
    "modernbert": ("ModernBert", ("head.dense", "head.norm", "classifier")),
}


def from_openrlhf(
    document: dict[str, Any], stored: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor], list[str]]:
    """Returns OpenRLHF's reward model as a sequence classifier, with notes, and any other checkpoint as it is."""
    named, prefix = class_name(document), document.get("value_head_prefix")
    heads = [prefix] if isinstance(prefix, str) else _OPENRLHF_HEADS
    head = next((name for each in heads if (name := f"{each}.weight") in stored), None)
    is_classifier = named.endswith(_CLASSIFIER)
    if not head or stored[head].shape[:1] != (1,) or head.replace(".weight", ".bias") in stored:
        return document, stored, []
    is_plain_already = is_classifier and "score.weight" in stored and (not prefix or _label_count(document) == 1)
    if is_plain_already or not (prefix or is_classifier or named in _OPENRLHF_CLASSES):
        return document, stored, []
    notes = [f"It is an OpenRLHF reward model, and is served as a sequence classifier whose head is {brief(head)}."]
    if document.get("normalize_reward") and "mean" in document:
        notes.append("Its scores are not normalized by the mean and std in config.json, which changes no ranking.")
    renamed = {name: tensor for name, tensor in stored.items() if name != head} | {"score.weight": stored[head]}
    # OpenRLHF reads the last token, even where that is the pad token.
    return _as_classifier(document, 1) | {"pad_token_id": None}, renamed, notes


def classifier_config(document: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """Returns the base's config as a classifier with the adapter's labels. Renames the adapter's value_head."""
    contents, is_classifier = adapter.contents, class_name(document).endswith(_CLASSIFIER)
    if not is_classifier:
        contents.copies = [
            replace(copy, name="score.weight") if copy.name == "value_head.weight" else copy for copy in contents.copies
        ]
    copies = {copy.name: copy.tensor for copy in contents.copies if copy.holder != "original_module"}
    name = next((name for name in CLASSIFIER_WEIGHTS if name in copies), None)
    if name is None and is_classifier:
        return document
    if name is None:
        raise adapter.settings.weights_error(
            "has no classifier head (score.weight or classifier.weight), and its base has none, so the head that it "
            "was trained with is not there. Train it with task_type SEQ_CLS, which saves the head, or call "
            "merge_and_unload() on the trained model and submit the result"
        )
    if len(shape := copies[name].shape) != 2 or shape[0] not in (1, 2):
        raise adapter.settings.weights_error(
            f"has {name} with the shape {list(shape)}. A reward model gives one score, or two (bad and good)"
        )
    return document if is_classifier and _label_count(document) == shape[0] else _as_classifier(document, shape[0])


def with_adapter_head(config: ModelConfig, stored: dict[str, Tensor], adapter: Adapter) -> dict[str, Tensor]:
    """Returns the base's tensors without the head of another task, and with the classifier head of the adapter."""
    copies = {copy.name: copy.tensor for copy in adapter.contents.copies if copy.holder != "original_module"}
    if config.is_encoder:
        modules = _ENCODER_HEADS[config.model_type][1]
        kept = _encoder_tensors(config, stored, modules)
        own = {name: tensor for name, tensor in copies.items() if name.rpartition(".")[0] in modules}
        missing = [name for module in modules if (name := f"{module}.weight") not in kept and name not in own]
    else:
        architecture = architecture_of(config)
        kept = {name: tensor for name, tensor in stored.items() if not re.search(r"(^|\.)(lm_head|embed_out)\.", name)}
        found = NameResolver(architecture, config.multimodal).assign(kept)
        head = [slot for slot in architecture.slots if not slot.name.startswith(architecture.prefix)]
        own = {slot.name: copies[slot.name] for slot in head if slot.name in copies}
        missing = [slot.name for slot in head if slot.name not in own and slot.name not in found and not slot.optional]
    if missing:
        raise adapter.settings.weights_error(
            f"lacks {brief_list(missing)}, and so does its base, so it was trained with random weights there that "
            "were not saved. Add that module to modules_to_save and train it again, or submit the merged model"
        )
    return kept | own


def _encoder_tensors(config: ModelConfig, stored: dict[str, Tensor], modules: tuple[str, ...]) -> dict[str, Tensor]:
    """Normalizes a pretrained encoder, which may lack its prefix, use old names for norms, or have another head."""
    prefix, kept = f"{ENCODERS[config.model_type]}.", {}
    is_bare = not any(name.startswith(prefix) for name in stored)
    for name, tensor in stored.items():
        name = (prefix if is_bare else "") + name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if name.rpartition(".")[0] in modules or (name.startswith(prefix) and ".pooler." not in name):
            kept[name] = tensor
    return kept


def _as_classifier(document: dict[str, Any], labels: int) -> dict[str, Any]:
    kind, names = str(document.get("model_type")), [f"LABEL_{number}" for number in range(labels)]
    # For a decoder, `ModelConfig` fills in the class name.
    stem = _ENCODER_HEADS[kind][0] if kind in ENCODERS else ""
    dropped = ("num_labels", "problem_type", *(("auto_map",) if kind in DECODERS else ()))
    return {key: value for key, value in document.items() if key not in dropped} | {
        "architectures": [stem + _CLASSIFIER],
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
    }


def _label_count(document: dict[str, Any]) -> object:
    names = document.get("id2label")
    return len(names) if isinstance(names, dict) and names else document.get("num_labels", 2)
