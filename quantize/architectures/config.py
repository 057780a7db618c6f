"""Parses and validates config.json: which model it describes, whether that can be served, and its sizes."""

import re
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from quantize.architectures.description import MAX_LAYERS, Architecture
from quantize.architectures.families import DECODERS, ENCODERS, KEY_ALIASES, SHARED_WITH_WRAPPER, built_in_class
from quantize.architectures.llama4 import MODEL_TYPES as LLAMA_4
from quantize.architectures.prequantized import pop_quantization
from quantize.formats.small_files import DROPPED_KEYS
from quantize.formats.tensors import brief
from quantize.introspection.client import run_query
from quantize.introspection.errors import UnknownModelTypeError
from submission.errors import RefusedError
from submission.spec import Role

_COUNTS = ("num_hidden_layers", "num_local_experts")
_COUNT_KEYS = {
    *(key for count in _COUNTS for key in (count, *KEY_ALIASES[count])),
    *("num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth", "num_labels"),
}
# A class with another task's head. transformers would use its tied embeddings as an untrained language model head.
_OTHER_HEAD = re.compile(r"For(?!ConditionalGeneration|Causal)[A-Z]")


def class_name(document: dict[str, Any]) -> str:
    """Returns the first of config.json's `architectures`, or an empty string."""
    names = document.get("architectures")
    return names[0] if isinstance(names, list) and names and isinstance(names[0], str) else ""


class ModelConfig:
    """The config of the model that will be served. For a multimodal model, that is its language model."""

    def __init__(self, label: str, document: dict[str, Any], role: Role, to_quantize: bool = False) -> None:
        self.label, self.role, self._to_quantize = label, role, to_quantize
        self.notes: list[str] = []
        self.document = dict(document)
        self._check_counts(self.document)
        # The quantization_config of an already quantized checkpoint, or else empty.
        self.quantization = pop_quantization(self.document, role, self.refusal)
        self._compressed = self.quantization if self.quantization.get("quant_method") == "compressed-tensors" else None
        is_quantized = bool(self._compressed) if self.quantization else to_quantize
        self._unfuse_experts = is_quantized and self.document.get("model_type") in LLAMA_4
        self.multimodal = self.document.get("model_type") == "gemma3" and role == "model"
        named, auto_map = self._named_class(), self.document.pop("auto_map", None)
        if self.multimodal:
            self.document, named, auto_map = self._gemma3_text(), "", None
        self.model_type = str(self.document.get("model_type"))
        self._defaults: dict[str, Any] = DECODERS[self.model_type].defaults if self.model_type in DECODERS else {}
        self.is_encoder = role == "reward" and self.model_type in ENCODERS
        is_uneven = any(self.document.get(key) for key in ("per_layer_config", "kv_sharing_modes"))
        # True if table.py lists the model's tensors, so that transformers need not be asked. Only compressed-tensors
        # itself knows the tensors of its formats.
        self.in_table = self.is_encoder or (self.model_type in DECODERS and not self._compressed and not is_uneven)
        # `architecture` is the name of the model's class.
        if self.in_table:
            self.architecture = named if self.is_encoder else built_in_class(self.model_type, role == "reward")
        else:
            self.architecture = self._introspect(named, auto_map)
        self.document["architectures"] = [self.architecture]
        if auto_map:
            self._check_remote_code(auto_map)
        if self.multimodal:
            self.notes.append("Only its language model is served; the vision tower is left out.")
        self._unset_invalid_pad_token()

    def updated(self, changes: dict[str, Any]) -> "ModelConfig":
        changed = ModelConfig(self.label, self.document | changes, self.role, self._to_quantize)
        changed.notes, changed.multimodal = self.notes, self.multimodal
        return changed

    @cached_property
    def introspected(self) -> Architecture:
        """The architecture according to transformers. Raises if transformers cannot run the config."""
        irrelevant = (*DROPPED_KEYS, "dtype", "torch_dtype", "_name_or_path")
        document = {key: value for key, value in self.document.items() if key not in irrelevant}
        stored = {"compressed": self._compressed, "unfused": self._unfuse_experts}
        answer = run_query("model", self.label, document=document, role=self.role, **stored)
        return TypeAdapter(Architecture).validate_python(answer)

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a size setting. For a model outside the table, a missing size is `default` or 0."""
        if not self.in_table:
            return self.introspected.sizes.get(key, default or 0)
        given = [name for name in (key, *KEY_ALIASES.get(key, ())) if name in self.document]
        value = self.document[given[0]] if given else self._defaults.get(key)
        value = default if value is None else value
        limit = MAX_LAYERS if key in _COUNTS else 2**31
        if type(value) is not int or not 0 < value <= limit:
            name, found = given[0] if given else key, brief(repr(value))
            raise self.refusal(f"gives {name} as {found}, not a whole number from 1 to {limit:,}. Correct it")
        return value

    def flag(self, key: str) -> bool:
        value = self.document.get(key, self._defaults.get(key))
        if value not in (None, True, False):
            raise self.refusal(f"gives {key} as {brief(value)}, which is neither true nor false. Correct it")
        return bool(value)

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        kv_heads = self.size("num_key_value_heads", self.heads)
        if self.in_table and self.heads % kv_heads:
            raise self.refusal(
                f"has {self.heads} attention heads, no multiple of its {kv_heads} key-value heads. Correct it"
            )
        return kv_heads

    @property
    def head_size(self) -> int:
        return self.size("head_dim", self.heads and self.size("hidden_size") // self.heads)

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        # RoBERTa's positions start after its padding index.
        return self.size("max_position_embeddings") - (2 if "roberta" in self.model_type else 0)

    @property
    def labels(self) -> int:
        names = self.document.get("id2label")
        return len(names) if isinstance(names, dict) and names else self.size("num_labels", 2)

    def refusal(self, text: str) -> RefusedError:
        return RefusedError(f"{self.label}: config.json {text}.")

    def _check_counts(self, settings: dict[str, Any], prefix: str = "") -> None:
        """Limits the numbers of layers, experts and labels, also when nested: transformers makes an object of each."""
        for key, value in settings.items():
            if isinstance(value, dict):
                self._check_counts(value, f"{prefix}{key}.")
            elif key in _COUNT_KEYS and type(value) is int and value > MAX_LAYERS:
                raise self.refusal(
                    f"gives {brief(prefix + key)} as {brief(value)}, and at most {MAX_LAYERS:,} can be served"
                )

    def _named_class(self) -> str:
        named = class_name(self.document)
        if self.role == "reward" and not named.endswith("ForSequenceClassification"):
            raise self.refusal(
                f"describes {brief(named or self.document.get('model_type'))}, which is no sequence classifier. "
                "A reward model must be a …ForSequenceClassification checkpoint"
            )
        if self.role == "model" and _OTHER_HEAD.search(named):
            raise self.refusal(
                f"describes {brief(named)}, which has no head that can be served. Submit a …ForCausalLM checkpoint"
            )
        return named

    def _introspect(self, named: str, auto_map: Any) -> str:
        """Replaces the document with the one that transformers would serve, and returns the model's class name."""
        self.document.pop("architectures", None)
        try:
            introspected = self.introspected
        except UnknownModelTypeError as error:
            raise (self._remote_code_error(auto_map) if auto_map else error) from None
        self.multimodal |= introspected.wrapped
        self.document = dict(introspected.document)
        self.model_type = self.document["model_type"]
        # vLLM knows some classes only in their vendors' spelling, such as PhiMoE.
        built_in = str(self.document["architectures"][0])
        return named if named.lower() == built_in.lower() else built_in

    def _unset_invalid_pad_token(self) -> None:
        """Unsets a pad token that has no embedding, which torch cannot load. Model merges often leave one."""
        pad = self.document.get("pad_token_id")
        if type(pad) is int and pad >= self.size("vocab_size") > 0:
            self.document["pad_token_id"] = None
            note = f"config.json gives pad_token_id as {brief(pad)}, which has no embedding, so it is unset."
            self.notes.append(note)

    def _gemma3_text(self) -> dict[str, Any]:
        if not isinstance(text := self.document.get("text_config"), dict):
            raise self.refusal("has no text_config, which a multimodal Gemma 3 needs. Copy it from the base model")
        outer = {key: self.document[key] for key in SHARED_WITH_WRAPPER if self.document.get(key) is not None}
        document = text | outer | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        return {key: value for key, value in document.items() if key != "auto_map"}

    def _check_remote_code(self, auto_map: Any) -> None:
        """Raises unless auto_map names a class that transformers has built in, as Phi-3's and others' do."""
        target = self._remote_class(auto_map)
        is_built_in = isinstance(target, str) and target.rpartition(".")[2].lower() == self.architecture.lower()
        if not (is_built_in or self.multimodal):
            raise self._remote_code_error(auto_map)
        self.notes.append(f"Its own code (auto_map) is not run; the built-in {self.architecture} serves it.")

    def _remote_class(self, auto_map: Any) -> Any:
        loader = "AutoModelForSequenceClassification" if self.role == "reward" else "AutoModelForCausalLM"
        targets = auto_map if isinstance(auto_map, dict) else {}
        return targets.get(loader) or next(iter(targets.values()), auto_map)

    def _remote_code_error(self, auto_map: Any) -> RefusedError:
        return self.refusal(
            f"needs remote code (auto_map names {brief(self._remote_class(auto_map))}), which is never run. "
            "Submit a checkpoint of an architecture that transformers has built in"
        )
