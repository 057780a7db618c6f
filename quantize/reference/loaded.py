"""A checkpoint's tokenizer, as `AutoTokenizer` loads it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from quantize.documents import DROPPED, encode, parse_object
from quantize.reference.asking import ask
from quantize.tokenizer import TOKENIZER_FILES

FILES = (*TOKENIZER_FILES, "config.json", "generation_config.json")

_OF_THE_BUILD = (*DROPPED, "quantization_config", "dtype", "torch_dtype", "auto_map")


@dataclass(frozen=True)
class Loaded:
    # As a tokenizer.json. transformers rebuilds that of many classes, and adds tokens from three other files.
    backend: str
    # By the names under which a chat template gets them, such as `eos_token`.
    special_tokens: dict[str, str]
    chat_template: str = ""
    splits_special_tokens: bool = False
    # Why `AutoConfig` refuses config.json, if it does.
    config_problem: str | None = None
    # Why generation_config.json cannot be used, if it cannot.
    generation_problem: str | None = None
    # A token to put before each text, where `backend` puts none.
    opens_with: str | None = None
    # The id and the text of each token that it puts before or after every text.
    framing: Sequence[tuple[int, str]] = ()
    # The ids that it gave to some ordinary texts, among them that for unknown characters.
    sampled: Sequence[int] = ()


def load_tokenizer(label: str, files: dict[str, bytes]) -> Loaded:
    asked = {name: files[name] for name in FILES if name in files}
    if "config.json" in asked:
        # So that one answer serves every profile, and both preflight and the predictor.
        config = parse_object(label, "config.json", asked["config.json"])
        asked["config.json"] = encode({key: config[key] for key in sorted(config) if key not in _OF_THE_BUILD})
    answer = ask("tokenizer", label, files=asked)
    # Where a multimodal model's processor has kept it.
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        answer["chat_template"] = (
            answer["chat_template"] or json.loads(files["chat_template.json"])["chat_template"] + ""
        )
    return Loaded(**answer)
