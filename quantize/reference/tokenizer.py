"""What `AutoTokenizer` makes of a checkpoint's files. This runs in the child process."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from quantize.reference.blame import blamed, cause_of
from submission.errors import RefusedError

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Some tokenizers fail only on what their vocabulary lacks.
_SAMPLE = "A b, é 猫 🙂 \U00013000\n"
_COPY = "Copy the tokenizer files from the base model."


def answer(files: dict[str, bytes]) -> dict[str, Any]:
    """The fields of `loaded.Loaded`."""
    with TemporaryDirectory(prefix="slipway-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        config, problem = _config(folder)
        with blamed("transformers cannot load its tokenizer", _COPY):
            tokenizer: Any = AutoTokenizer.from_pretrained(folder, config=config, **_LOCAL)
            if not hasattr(tokenizer, "backend_tokenizer"):
                tokenizer = _as_saved(folder, type(tokenizer).__name__)
            tokenizer.decode(tokenizer.encode(_SAMPLE))
            template = tokenizer.chat_template
            template = template.get("default") if isinstance(template, dict) else template
            return {
                "backend": tokenizer.backend_tokenizer.to_str(),
                "special_tokens": {key: str(token) for key, token in tokenizer.special_tokens_map.items()},
                "chat_template": template if isinstance(template, str) else "",
                "splits_special_tokens": bool(tokenizer.split_special_tokens),
                "config_problem": problem,
            }


def _config(folder: str) -> tuple[Any, str | None]:
    """Its `model_type` can decide the tokenizer's class."""
    try:
        return AutoConfig.from_pretrained(folder, **_LOCAL), None
    except Exception as error:
        return None, cause_of(error)


def _as_saved(folder: str, name: str) -> Any:
    if not Path(folder, "tokenizer.json").exists():
        raise RefusedError(f"its tokenizer is a {name}, which gives no offsets of tokens. Add a tokenizer.json.")
    return PreTrainedTokenizerFast.from_pretrained(folder, **_LOCAL)
