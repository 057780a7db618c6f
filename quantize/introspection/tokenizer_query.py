"""Loads a checkpoint's tokenizer with `AutoTokenizer` and describes it. This runs in the worker."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from quantize.formats.tokenizer_files import COPY_TOKENIZER
from quantize.introspection.encoding_query import encode_all
from quantize.introspection.errors import cause_of, refuse_on_error
from quantize.introspection.limits import cpu_budget
from submission.disk import raising_disk_full_error
from submission.errors import RefusedError

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Some tokenizers fail only on what their vocabulary lacks, and a bad pattern only on a long run of like characters.
_SAMPLES = (
    "A b, é 猫 🙂 \U00013000 \U000f0000\n",
    "User: Once upon a time, there was a river, and it ran through the old town to the sea.\nBot: Where's it now? " * 4,
    *(f"{run * 64}{end}" for run in ("a", "A", "ab", "a ", " ", "\n", "1", "!", "猫") for end in "!a"),
)
# Loading may take _CPU_SECONDS, and as much again for every _BYTES of files. Real tokenizers need under a third.
_CPU_SECONDS, _BYTES = 8, 2**22


def answer(files: dict[str, bytes]) -> dict[str, Any]:
    """Returns the fields of `TokenizerInfo`."""
    seconds = _CPU_SECONDS * (1 + sum(map(len, files.values())) / _BYTES)
    slow = f"transformers needs too much time or memory to load its tokenizer. {COPY_TOKENIZER}"
    with TemporaryDirectory(prefix="slipway-") as folder:
        with raising_disk_full_error(Path(folder).parent):
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
        with cpu_budget(_CPU_SECONDS, "transformers needs too much time or memory to read config.json. Correct it."):
            config, problem = _load_config(folder)
        with cpu_budget(seconds, slow), refuse_on_error("transformers cannot load its tokenizer", COPY_TOKENIZER):
            tokenizer: Any = AutoTokenizer.from_pretrained(folder, config=config, **_LOCAL)
            if not hasattr(tokenizer, "backend_tokenizer"):
                tokenizer = _load_tokenizer_json(folder, type(tokenizer).__name__)
            backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
            sampled = {index for ids in encode_all(backend, _SAMPLES) for index in ids}
            tokenizer.decode(tokenizer.encode(_SAMPLES[0]))
            template = template.get("default") if isinstance(template, dict) else template
            return {
                "backend": backend.to_str(),
                "special_tokens": {key: str(token) for key, token in tokenizer.special_tokens_map.items()},
                "chat_template": template if isinstance(template, str) else "",
                "splits_special_tokens": bool(tokenizer.split_special_tokens),
                "config_problem": problem,
                "generation_problem": _generation_problem(folder) if "generation_config.json" in files else None,
                "framing": _framing_tokens(backend),
                "sampled": sorted(sampled),
            }


def _framing_tokens(backend: Any) -> list[tuple[int, str]]:
    encoding = backend.encode("a")
    places = zip(encoding.ids, encoding.tokens, encoding.sequence_ids, strict=True)
    return [(index, token) for index, token, sequence in places if sequence is None]


def _load_config(folder: str) -> tuple[Any, str | None]:
    """Returns the model's config, whose `model_type` can decide the tokenizer's class, or else the error."""
    try:
        return AutoConfig.from_pretrained(folder, **_LOCAL), None
    except Exception as error:
        return None, cause_of(error)


def _generation_problem(folder: str) -> str | None:
    try:
        ends = GenerationConfig.from_pretrained(folder, local_files_only=True).eos_token_id
    except Exception as error:
        return cause_of(error)
    is_valid = ends is None or all(isinstance(each, int) for each in (ends if isinstance(ends, list) else [ends]))
    return None if is_valid else "eos_token_id is neither a whole number nor a list of them"


def _load_tokenizer_json(folder: str, name: str) -> Any:
    if not Path(folder, "tokenizer.json").exists():
        raise RefusedError(f"its tokenizer is a {name}, which gives no offsets of tokens. Add a tokenizer.json.")
    return PreTrainedTokenizerFast.from_pretrained(folder, **_LOCAL)
