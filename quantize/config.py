"""config.json: which architecture it describes, whether that can be served, and its sizes."""

from dataclasses import dataclass
from typing import Any

from quantize.tensors import shown
from submission.errors import RefusedError
from submission.spec import Role

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class Family:
    # What its class names start with.
    stem: str
    # What transformers assumes where config.json is silent. None follows from the other sizes.
    defaults: dict[str, Any]


def _family(stem: str, *sizes: int | None, **more: int) -> Family:
    return Family(stem, dict(zip(_SIZES, sizes, strict=True)) | more)


DECODERS = {
    "llama": _family("Llama", 32000, 4096, 11008, 32, 32, None, None, 2048, False),
    "mistral": _family("Mistral", 32000, 4096, 14336, 32, 32, 8, None, 131072, False),
    "mixtral": _family("Mixtral", 32000, 4096, 14336, 32, 32, 8, None, 131072, False, num_local_experts=8),
    "qwen2": _family("Qwen2", 151936, 4096, 22016, 32, 32, 32, None, 32768, False),
    "qwen3": _family("Qwen3", 151936, 4096, 22016, 32, 32, 32, 128, 32768, False),
    "qwen3_moe": _family(
        "Qwen3Moe", 151936, 2048, 6144, 24, 32, 4, None, 32768, False,
        num_local_experts=128, moe_intermediate_size=768, decoder_sparse_step=1,
    ),
    "gemma": _family("Gemma", 256000, 3072, 24576, 28, 16, 16, 256, 8192, True),
    "gemma2": _family("Gemma2", 256000, 2304, 9216, 26, 8, 4, 256, 8192, True),
    "gemma3_text": _family("Gemma3", 262208, 2304, 9216, 26, 8, 4, 256, 131072, True),
    "phi3": _family("Phi3", 32064, 3072, 8192, 32, 32, None, None, 4096, False),
    "gpt2": _family("GPT2", 50257, 768, None, 12, 12, None, None, 1024, True),
}  # fmt: skip
# These can only be reward models. Each has the prefix of its tensors' names.
ENCODERS = {
    "bert": "bert",
    "roberta": "roberta",
    "xlm-roberta": "roberta",
    "distilbert": "distilbert",
    "electra": "electra",
    "deberta-v2": "deberta",
    "modernbert": "model",
}

_SPELLINGS = {
    "hidden_size": ("n_embd", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "max_position_embeddings": ("n_positions",),
    "num_local_experts": ("num_experts",),
}
_COUNTS = ("num_hidden_layers", "num_local_experts")
_MOST_LAYERS = 1024


class Config:
    """The config of the model that will be served: of a multimodal Gemma 3, that of its language model."""

    def __init__(self, label: str, document: dict[str, Any], role: Role) -> None:
        self.label, self.role = label, role
        self.notes: list[str] = []
        self._check_not_quantized(document)
        self.multimodal = document.get("model_type") == "gemma3" and role == "model"
        self.document = self._language_model(document) if self.multimodal else dict(document)
        self.model_type = str(self.document.get("model_type"))
        self._defaults = DECODERS[self.model_type].defaults if self.model_type in DECODERS else {}
        self.architecture = self._architecture()
        self._drop_impossible_padding()

    def size(self, key: str, otherwise: int | None = None) -> int:
        given = [name for name in (key, *_SPELLINGS.get(key, ())) if name in self.document]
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
        return bool(self.document.get(key, self._defaults.get(key)))

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        kv_heads = self.size("num_key_value_heads", self.heads)
        if self.heads % kv_heads:
            raise self.refusal(
                f"has {self.heads} attention heads, no multiple of its {kv_heads} key-value heads. Correct it"
            )
        return kv_heads

    @property
    def head_size(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.heads)

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        # RoBERTa's positions start after its padding index.
        return self.size("max_position_embeddings") - (2 if self.model_type in ("roberta", "xlm-roberta") else 0)

    @property
    def labels(self) -> int:
        names = self.document.get("id2label")
        return len(names) if isinstance(names, dict) and names else self.size("num_labels", 2)

    def refusal(self, text: str) -> RefusedError:
        return RefusedError(f"{self.label}: config.json {text}.")

    def _check_not_quantized(self, document: dict[str, Any]) -> None:
        for key in ("quantization_config", "compression_config", "quantization"):
            if settings := document.get(key):
                method = settings.get("quant_method") if isinstance(settings, dict) else None
                raise self.refusal(
                    f"has a {key}: the model is already quantized{f' ({shown(method)})' if method else ''}. "
                    "Submit the repo with the original bf16, fp16 or fp32 weights"
                )

    def _drop_impossible_padding(self) -> None:
        """A merge can keep one parent's added pad token and the other's embeddings, which torch cannot load."""
        pad = self.document.get("pad_token_id")
        if type(pad) is int and pad >= self.size("vocab_size"):
            self.document["pad_token_id"] = None
            self.notes.append(
                f"config.json gives pad_token_id as {shown(pad)}, which has no embedding, so it is unset."
            )

    def _language_model(self, document: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(text := document.get("text_config"), dict):
            raise self.refusal("has no text_config, which a multimodal Gemma 3 needs. Copy it from the base model")
        self.notes.append("Only its language model is served; the vision tower is left out.")
        shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
        outer = {key: document[key] for key in shared if document.get(key) is not None}
        return text | outer | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}

    def _architecture(self) -> str:
        listed, remote = self.document.get("architectures"), self.document.pop("auto_map", None)
        named = listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], str) else None
        known = self.model_type in DECODERS or (self.role == "reward" and self.model_type in ENCODERS)
        stock = self._stock_class(named) if known else None
        if remote:
            self._check_remote_code(remote, stock)
        if self.role == "reward" and not (named or "").endswith("ForSequenceClassification"):
            raise self.refusal(
                f"describes {shown(named or self.model_type)}, which is no sequence classifier. A reward model must be "
                "a …ForSequenceClassification checkpoint"
            )
        if stock is None:
            served = [*DECODERS, *(ENCODERS if self.role == "reward" else ())]
            raise self.refusal(
                f"has model_type {shown(self.document.get('model_type'))}, an architecture that cannot be served as a "
                f"{'reward' if self.role == 'reward' else 'chat'} model. Submit one of: {', '.join(served)}"
            )
        # Old conversions spell it LLaMAForCausalLM.
        if named and named.lower() != stock.lower():
            raise self.refusal(
                f"describes {shown(named)}, which has no head that can be served. Submit a {stock} checkpoint"
            )
        self.document["architectures"] = [stock]
        return stock

    def _stock_class(self, named: str | None) -> str:
        if self.model_type in ENCODERS:
            return named or ""
        stem = DECODERS[self.model_type].stem
        if self.role == "reward":
            return f"{stem}{'Text' if stem == 'Gemma3' else ''}ForSequenceClassification"
        return "GPT2LMHeadModel" if stem == "GPT2" else f"{stem}ForCausalLM"

    def _check_remote_code(self, remote: Any, stock: str | None) -> None:
        """Phi-3 and others still point to their own copy of a class that transformers has since taken in."""
        loader = "AutoModelForSequenceClassification" if self.role == "reward" else "AutoModelForCausalLM"
        targets = remote if isinstance(remote, dict) else {}
        target = targets.get(loader) or next(iter(targets.values()), remote)
        if stock is None or not isinstance(target, str) or target.rpartition(".")[2] != stock:
            raise self.refusal(
                f"needs remote code (auto_map names {shown(target)}), which is never run. "
                "Submit a checkpoint of an architecture that transformers has built in"
            )
        self.notes.append(f"Its own code (auto_map) is not run; the built-in {stock} serves it.")
