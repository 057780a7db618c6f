"""Encodes texts with an untrusted tokenizer, whose regular expressions can run for ever. This runs in the worker."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from quantize.formats.tokenizer_files import COPY_TOKENIZER
from quantize.introspection.errors import refuse_on_error
from quantize.introspection.limits import cpu_budget
from submission.errors import RefusedError

# Real tokenizers take a few milliseconds.
_CPU_SECONDS = 2
# Unicode normalization turns one character into at most 33 bytes.
_MAX_TOKENS_PER_CHARACTER = 40
_PARTS = "normalizer, pre_tokenizer or decoder"


def answer(tokenizer_json: str, texts: list[str]) -> list[list[int]]:
    return encode_all(Tokenizer.from_str(tokenizer_json), texts)


def encode_all(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Returns each text's ids, and checks that they decode. Like the predictor, it turns padding and truncation off."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    slow = f"its tokenizer takes too much time or memory for a short text, so a pattern of its {_PARTS} is at fault."
    with (
        cpu_budget(_CPU_SECONDS, f"{slow} {COPY_TOKENIZER}"),
        refuse_on_error("its tokenizer fails on ordinary text", COPY_TOKENIZER),
    ):
        rows: list[list[int]] = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        for text, ids in zip(texts, rows, strict=True):
            if len(ids) > _MAX_TOKENS_PER_CHARACTER * (len(text) + 1):
                raise RefusedError(
                    f"its tokenizer makes {len(ids):,} tokens of {len(text):,} characters. {COPY_TOKENIZER}"
                )
            tokenizer.decode(ids, skip_special_tokens=False)
        return rows
