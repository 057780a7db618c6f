"""Validates a checkpoint's tokenizer files and reads their vocabulary, without importing transformers."""

from collections.abc import Iterable, Iterator
from typing import Any

from quantize.formats.small_files import dump_json, parse_object, parse_settings
from quantize.formats.tensors import brief
from submission.chat.control_tokens import CHAT_MARKER
from submission.errors import RefusedError

_SENTENCEPIECE = ("tokenizer.model", "spm.model", "sentencepiece.bpe.model")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
VOCABULARY_FILES = ("tokenizer.json", *_SENTENCEPIECE, "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *(*VOCABULARY_FILES, "merges.txt"),
    *(_TOKENIZER_CONFIG, _SPECIAL_TOKENS, "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)

COPY_TOKENIZER = "Copy the tokenizer files from the base model."
RESIZE_ADVICE = "Call resize_token_embeddings before saving, or upload the tokenizer that the model was trained with."

# Google's text-only Gemma 3 has this token just past its embeddings.
_GEMMA_IMAGE_TOKEN = "<image_soft_token>"
# Loading takes time that grows with the square of a token's length. The longest real ones have about 1,000 characters.
_MAX_TOKEN_LENGTH = 4096


class TokenizerFiles:
    def __init__(self, label: str, files: dict[str, bytes]) -> None:
        self._label = label
        self.files = {name: data for name, data in files.items() if name in TOKENIZER_FILES}
        self._settings = parse_settings(label, _TOKENIZER_CONFIG, files.get(_TOKENIZER_CONFIG, b"{}"))
        self._drop_remote_code()
        self._drop_paths()
        self._added: set[str] = set()
        special_map = self._read_json(_SPECIAL_TOKENS)
        self._special = {_GEMMA_IMAGE_TOKEN, *_named_tokens(self._settings), *_named_tokens(special_map)}
        self.ids = self._vocabulary()
        self._add_extra_tokens()
        self._check_lengths()

    def require_embeddings(self, embedding: str, rows: int) -> None:
        """Raises if a token of ordinary text has no embedding.

        Special tokens are exempt: trainers often add one without resizing, and the predictor encodes it as text.
        """
        exempt = self._special | set(filter(CHAT_MARKER.fullmatch, self._added))
        beyond = sorted((number, token) for token, number in self.ids.items() if number >= rows and token not in exempt)
        if beyond:
            raise RefusedError(
                f"{self._label}: the tokenizer has {beyond[-1][0] + 1:,} tokens, but {embedding} has only {rows:,} "
                f"rows, so {brief(beyond[0][1])} has no embedding. {RESIZE_ADVICE}"
            )

    def _check_lengths(self) -> None:
        if len(longest := max((*self.ids, *self._special), key=len)) > _MAX_TOKEN_LENGTH:
            raise RefusedError(
                f"{self._label}: its tokenizer has a token of {len(longest):,} characters ({brief(longest)}), and the "
                f"limit is {_MAX_TOKEN_LENGTH:,}. {COPY_TOKENIZER}"
            )

    def _drop_remote_code(self) -> None:
        if not self._settings.pop("auto_map", None):
            return
        if "tokenizer.json" not in self.files:
            raise RefusedError(
                f"{self._label}: {_TOKENIZER_CONFIG} needs remote code (auto_map), which is never run. "
                "Add a tokenizer.json."
            )
        self._settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        self.files[_TOKENIZER_CONFIG] = dump_json(self._settings)

    def _drop_paths(self) -> None:
        """Removes the paths on the author's machine that old saves contain, since transformers may open them."""
        kept = {key: value for key, value in self._settings.items() if not key.endswith(("_file", "_files"))}
        if len(kept) < len(self._settings):
            self.files[_TOKENIZER_CONFIG] = dump_json(kept)

    def _vocabulary(self) -> dict[str, int]:
        if "tokenizer.json" in self.files:
            return self._from_tokenizer_json()
        if name := next((name for name in _SENTENCEPIECE if name in self.files), None):
            return self._from_sentencepiece(name)
        if "vocab.json" in self.files and "merges.txt" in self.files:
            return self._validate_ids("vocab.json", self._read_json("vocab.json"))
        if "vocab.txt" in self.files:
            lines = self.files["vocab.txt"].decode(errors="replace").removesuffix("\n").split("\n")
            return {token: number for number, token in enumerate(lines)}
        usual = "no tokenizer.json, tokenizer.model or vocab.json"
        found = "vocab.json but no merges.txt" if "vocab.json" in self.files else usual
        raise RefusedError(f"{self._label} has no tokenizer: it has {found}. {COPY_TOKENIZER}")

    def _from_tokenizer_json(self) -> dict[str, int]:
        document = self._read_json("tokenizer.json")
        try:
            vocabulary = document["model"]["vocab"]
            if isinstance(vocabulary, list):
                vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
            added = {token["content"]: token["id"] for token in document.get("added_tokens") or []}
            self._added |= set(added)
            self._special |= _marked_special(document.get("added_tokens") or [])
            return self._validate_ids("tokenizer.json", vocabulary | added)
        except (LookupError, TypeError):
            raise self._unreadable("tokenizer.json") from None

    def _from_sentencepiece(self, name: str) -> dict[str, int]:
        from sentencepiece import SentencePieceProcessor

        try:
            model = SentencePieceProcessor()
            model.LoadFromSerializedProto(self.files[name])
            return self._validate_ids(name, {model.id_to_piece(n): n for n in range(model.get_piece_size())})
        except (RuntimeError, ValueError):
            raise self._unreadable(name) from None

    def _add_extra_tokens(self) -> None:
        """Adds the tokens that transformers adds from other files on loading, in its order."""
        try:
            listed = self._settings.get("added_tokens_decoder") or {}
            added = {token["content"]: int(number) for number, token in listed.items()}
            self._special |= _marked_special(listed.values())
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self._unreadable(_TOKENIZER_CONFIG) from None
        if not added and (legacy := self._read_json("added_tokens.json")):
            added = self._validate_ids("added_tokens.json", legacy)
        tokens = sorted((token for token in added if isinstance(token, str)), key=added.__getitem__)
        self._added |= set(tokens)
        new = [token for token in tokens if token not in self.ids]
        self.ids |= {token: number for number, token in enumerate(new, max(self.ids.values()) + 1)}

    def _validate_ids(self, name: str, ids: dict[Any, Any]) -> dict[str, int]:
        if set(map(type, ids)) != {str} or set(map(type, ids.values())) != {int}:
            raise self._unreadable(name)
        return ids

    def _read_json(self, name: str) -> dict[str, Any]:
        return parse_object(self._label, name, self.files.get(name, b"{}"))

    def _unreadable(self, name: str) -> RefusedError:
        return RefusedError(f"{self._label}: {name} holds no vocabulary that can be read. {COPY_TOKENIZER}")


def token_text(token: Any) -> str | None:
    """Returns the text of a token that a settings file gives as a string or as an object."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_tokens(settings: dict[str, Any]) -> Iterator[str]:
    """Yields the tokens under keys such as `pad_token` and `additional_special_tokens`."""
    for key, value in settings.items():
        if key.endswith("_token"):
            yield from filter(None, [token_text(value)])
        elif key.endswith("_special_tokens") and isinstance(value, list | dict):
            yield from filter(None, map(token_text, value.values() if isinstance(value, dict) else value))


def _marked_special(tokens: Iterable[dict[str, Any]]) -> set[str]:
    return {text for token in tokens if token.get("special") and (text := token_text(token))}
