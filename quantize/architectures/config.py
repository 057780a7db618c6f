"""config.json: which model it describes, whether that can be served, and its sizes."""

import re
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from quantize.architectures.description import Architecture
from quantize.architectures.families import DECODERS, ENCODERS, SPELLINGS, Family, stock_class
from quantize.architectures.llama4 import MODEL_TYPES as LLAMA_4
from quantize.architectures.prequantized import quantization_of
from quantize.documents import DROPPED
from quantize.reference.asking import ask
from quantize.tensors import shown
from submission.errors import RefusedError
from submission.spec import Role

__all__ = ["DECODERS", "DROPPED", "ENCODERS", "Config", "Family"]

_COUNTS = ("num_hidden_layers", "num_local_experts")
_COUNTED = {
    *(key for count in _COUNTS for key in (count, *SPELLINGS[count])),
    *("num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth", "num_labels"),
}
_MOST_LAYERS = 1024
# transformers would give such a checkpoint the embeddings as its head, if they are tied, though it was not trained so.
_OTHER_HEAD = re.compile(r"For(?!ConditionalGeneration|Causal)[A-Z]")


class Config:
    """The config of the model that will be served: of a multimodal one, that of its language model."""

    def __init__(self, label: str, document: dict[str, Any], role: Role, to_quantize: bool = False) -> None:
        self.label, self.role = label, role
        self.notes: list[str] = []
        self.document = dict(document)
        self._check_counts(self.document)
        # How the weights are stored, if they are already quantized.
        self.quantization = quantization_of(self.document, role, self.refusal)
        is_quantized = bool(self._compressed) if self.quantization else to_quantize
        self._experts_apart = is_quantized and self.document.get("model_type") in LLAMA_4
        self.multimodal = self.document.get("model_type") == "gemma3" and role == "model"
        named, remote = self._named_class(), self.document.pop("auto_map", None)
        if self.multimodal:
            self.document, named, remote = self._gemma3_text(), None, None
        self.model_type = str(self.document.get("model_type"))
        self._defaults: dict[str, Any] = DECODERS[self.model_type].defaults if self.model_type in DECODERS else {}
        self.is_encoder = role == "reward" and self.model_type in ENCODERS
        is_uneven = any(self.document.get(key) for key in ("per_layer_config", "kv_sharing_modes"))
        # Whether the table describes it. Only their own library knows the tensors of compressed-tensors' formats.
        self.listed = self.is_encoder or (self.model_type in DECODERS and not self._compressed and not is_uneven)
        self.architecture = self._listed_class(named) if self.listed else self._describe(named, remote)
        self.document["architectures"] = [self.architecture]
        if remote:
            self._check_remote_code(remote)
        if self.multimodal:
            self.notes.append("Only its language model is served; the vision tower is left out.")
        self._drop_impossible_padding()

    @cached_property
    def described(self) -> Architecture:
        """By transformers, which refuses a config that it cannot run."""
        unasked = (*DROPPED, "dtype", "torch_dtype", "_name_or_path")
        document = {key: value for key, value in self.document.items() if key not in unasked}
        stored = {"compressed": self._compressed, "apart": self._experts_apart}
        answer = ask("model", self.label, document=document, role=self.role, **stored)
        return TypeAdapter(Architecture).validate_python(answer)

    def size(self, key: str, otherwise: int | None = None) -> int:
        """Of a model that is not listed, 0 where it has no such size."""
        if not self.listed:
            return self.described.sizes.get(key, otherwise or 0)
        given = [name for name in (key, *SPELLINGS.get(key, ())) if name in self.document]
        value = self.document[given[0]] if given else self._defaults.get(key)
        value = otherwise if value is None else value
        most = _MOST_LAYERS if key in _COUNTS else 2**31
        if type(value) is not int or not 0 < value <= most:
            name = given[0] if given else key
            raise self.refusal(
                f"gives {name} as {shown(repr(value))}, not a whole number from 1 to {most:,}. Correct it"
            )
        return value

    def flag(self, key: str) -> bool:
        value = self.document.get(key, self._defaults.get(key))
        if value not in (None, True, False):
            raise self.refusal(f"gives {key} as {shown(value)}, which is neither true nor false. Correct it")
        return bool(value)

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        kv_heads = self.size("num_key_value_heads", self.heads)
        if self.listed and self.heads % kv_heads:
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

    @property
    def _compressed(self) -> dict[str, Any] | None:
        return self.quantization if self.quantization.get("quant_method") == "compressed-tensors" else None

    def _check_counts(self, settings: dict[str, Any], place: str = "") -> None:
        """transformers makes an object for each layer, expert and label, also in a nested config."""
        for key, value in settings.items():
            if isinstance(value, dict):
                self._check_counts(value, f"{place}{key}.")
            elif key in _COUNTED and type(value) is int and value > _MOST_LAYERS:
                raise self.refusal(
                    f"gives {shown(place + key)} as {shown(value)}, and at most {_MOST_LAYERS:,} can be served"
                )

    def _named_class(self) -> str | None:
        listed = self.document.get("architectures")
        named = listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], str) else None
        if self.role == "reward" and not (named or "").endswith("ForSequenceClassification"):
            raise self.refusal(
                f"describes {shown(named or self.document.get('model_type'))}, which is no sequence classifier. "
                "A reward model must be a …ForSequenceClassification checkpoint"
            )
        if self.role == "model" and named and _OTHER_HEAD.search(named):
            raise self.refusal(
                f"describes {shown(named)}, which has no head that can be served. Submit a …ForCausalLM checkpoint"
            )
        return named

    def _listed_class(self, named: str | None) -> str:
        return (named or "") if self.is_encoder else stock_class(self.model_type, self.role == "reward")

    def _describe(self, named: str | None, remote: Any) -> str:
        self.document.pop("architectures", None)
        try:
            described = self.described
        except RefusedError as error:
            raise (self._needs_code(remote) if remote and "does not know" in str(error) else error) from None
        self.multimodal |= described.wrapped
        self.document = dict(described.document)
        self.model_type = self.document["model_type"]
        # vLLM knows some classes only as their makers spelt them, such as PhiMoE.
        stock = str(self.document["architectures"][0])
        return named if named and named.lower() == stock.lower() else stock

    def _drop_impossible_padding(self) -> None:
        """A merge can keep one parent's added pad token and the other's embeddings, which torch cannot load."""
        pad = self.document.get("pad_token_id")
        if type(pad) is int and pad >= self.size("vocab_size") > 0:
            self.document["pad_token_id"] = None
            self.notes.append(
                f"config.json gives pad_token_id as {shown(pad)}, which has no embedding, so it is unset."
            )

    def _gemma3_text(self) -> dict[str, Any]:
        if not isinstance(text := self.document.get("text_config"), dict):
            raise self.refusal("has no text_config, which a multimodal Gemma 3 needs. Copy it from the base model")
        shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
        outer = {key: self.document[key] for key in shared if self.document.get(key) is not None}
        document = text | outer | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        return {key: value for key, value in document.items() if key != "auto_map"}

    def _check_remote_code(self, remote: Any) -> None:
        """Phi-3 and others still point to their own copy of a class that transformers has since taken in."""
        target = self._remote_class(remote)
        is_built_in = isinstance(target, str) and target.rpartition(".")[2].lower() == self.architecture.lower()
        if not (is_built_in or self.multimodal):
            raise self._needs_code(remote)
        self.notes.append(f"Its own code (auto_map) is not run; the built-in {self.architecture} serves it.")

    def _remote_class(self, remote: Any) -> Any:
        loader = "AutoModelForSequenceClassification" if self.role == "reward" else "AutoModelForCausalLM"
        targets = remote if isinstance(remote, dict) else {}
        return targets.get(loader) or next(iter(targets.values()), remote)

    def _needs_code(self, remote: Any) -> RefusedError:
        return self.refusal(
            f"needs remote code (auto_map names {shown(self._remote_class(remote))}), which is never run. "
            "Submit a checkpoint of an architecture that transformers has built in"
        )
