"""Runs an outsider's tokenizer, whose patterns can take any time, on some texts. This runs in the child process."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from quantize.reference.blame import blamed
from quantize.reference.limits import cpu_budget
from submission.errors import RefusedError

COPY = "Copy the tokenizer files from the base model."

# Real tokenizers take a few milliseconds.
_CPU_SECONDS = 2
# Unicode normalization turns one character into at most 33 bytes.
_MOST_TOKENS_PER_CHARACTER = 40
_PARTS = "normalizer, pre_tokenizer or decoder"


def answer(backend: str, texts: list[str]) -> list[list[int]]:
    return encode_all(plain_tokenizer(backend), texts)


def plain_tokenizer(backend: str) -> Tokenizer:
    """Load a tokenizer.json without its padding and truncation, as the predictor does."""
    tokenizer = Tokenizer.from_str(backend)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode_all(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Return the ids of each text, with no tokens added around it, once they have also been decoded."""
    slow = f"its tokenizer takes too much time or memory for a short text, so a pattern of its {_PARTS} is at fault."
    with cpu_budget(_CPU_SECONDS, f"{slow} {COPY}"), blamed("its tokenizer fails on ordinary text", COPY):
        rows: list[list[int]] = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
        for text, ids in zip(texts, rows, strict=True):
            if len(ids) > _MOST_TOKENS_PER_CHARACTER * (len(text) + 1):
                raise RefusedError(f"its tokenizer makes {len(ids):,} tokens of {len(text):,} characters. {COPY}")
            tokenizer.decode(ids, skip_special_tokens=False)
        return rows
