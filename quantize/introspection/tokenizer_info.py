"""Describes a checkpoint's tokenizer as `AutoTokenizer` loads it, without importing transformers here."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from quantize.formats.small_files import DROPPED_KEYS, dump_json, parse_object
from quantize.formats.tokenizer_files import TOKENIZER_FILES
from quantize.introspection.client import run_query

TOKENIZER_INPUTS = (*TOKENIZER_FILES, "config.json", "generation_config.json")

_BUILD_KEYS = (*DROPPED_KEYS, "quantization_config", "dtype", "torch_dtype", "auto_map")


@dataclass(frozen=True)
class TokenizerInfo:
    # The text of a tokenizer.json. transformers rebuilds it for many classes, and adds tokens from three other files.
    backend: str
    # The special tokens by the names that a chat template uses, such as `eos_token`.
    special_tokens: dict[str, str]
    chat_template: str = ""
    splits_special_tokens: bool = False
    # The error that `AutoConfig` raises for config.json, if any.
    config_problem: str | None = None
    # The reason why generation_config.json is unusable, if it is.
    generation_problem: str | None = None
    # A token to prepend to each text, if `backend` prepends none.
    opens_with: str | None = None
    # The id and text of each token that the tokenizer adds before or after every text.
    framing: Sequence[tuple[int, str]] = ()
    # The ids of some sample texts, including the id for unknown characters.
    sampled: Sequence[int] = ()


def load_tokenizer(label: str, files: dict[str, bytes]) -> TokenizerInfo:
    inputs = {name: files[name] for name in TOKENIZER_INPUTS if name in files}
    if "config.json" in inputs:
        # Without the keys that a build changes, one cached result serves every profile, preflight and the predictor.
        config = parse_object(label, "config.json", inputs["config.json"])
        inputs["config.json"] = dump_json({key: config[key] for key in sorted(config) if key not in _BUILD_KEYS})
    info = run_query("tokenizer", label, files=inputs)
    # A multimodal model's processor keeps the template in chat_template.json.
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if not info["chat_template"]:
            info["chat_template"] = json.loads(files["chat_template.json"])["chat_template"] + ""  # text only
    return TokenizerInfo(**info)
