"""A checkpoint's tokenizer: its files, and the tokens that it can produce."""

from collections.abc import Iterable, Iterator
from typing import Any

from quantize.documents import encode, parse_object, parse_settings
from quantize.tensors import shown
from submission.chat.controls import MARKER
from submission.errors import RefusedError

_SENTENCEPIECE = ("tokenizer.model", "spm.model", "sentencepiece.bpe.model")
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
VOCABULARY_FILES = ("tokenizer.json", *_SENTENCEPIECE, "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *(*VOCABULARY_FILES, "merges.txt"),
    *(_SETTINGS, _SPECIAL_TOKENS, "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)

RESIZE = "Call resize_token_embeddings before saving, or upload the tokenizer that the model was trained with."

# Google's text-only Gemma 3 has this token just past its embeddings.
_TOLERATED = "<image_soft_token>"
# Loading takes time that grows with the square of a token's length. The longest real ones have about 1,000 characters.
_LONGEST_TOKEN = 4096
_COPY = "Copy the tokenizer files from the base model."


class Tokenizer:
    def __init__(self, label: str, files: dict[str, bytes]) -> None:
        self._label = label
        self.files = {name: data for name, data in files.items() if name in TOKENIZER_FILES}
        self._settings = parse_settings(label, _SETTINGS, files.get(_SETTINGS, b"{}"))
        self._drop_remote_code()
        self._drop_paths()
        self._added: set[str] = set()
        self._special = {_TOLERATED, *_named_tokens(self._settings), *_named_tokens(self._object(_SPECIAL_TOKENS))}
        self.ids = self._vocabulary()
        self._add(self._added_elsewhere())
        self._check_lengths()

    @property
    def chat_template(self) -> str:
        return self.files.get("chat_template.jinja", b"").decode(errors="replace") or str(
            self._settings.get("chat_template") or ""
        )

    def check_fits(self, embedding: str, rows: int) -> None:
        """Refuse a token of ordinary text that has no embedding.

        Trainers often add a pad token and leave the embeddings as they are. The predictor spells such a token as text.
        """
        beyond = sorted(
            (number, token)
            for token, number in self.ids.items()
            if number >= rows and token not in self._special and not (token in self._added and MARKER.fullmatch(token))
        )
        if beyond:
            raise RefusedError(
                f"{self._label}: the tokenizer has {beyond[-1][0] + 1:,} tokens, but {embedding} has only {rows:,} "
                f"rows, so {shown(beyond[0][1])} has no embedding. {RESIZE}"
            )

    def _check_lengths(self) -> None:
        if len(longest := max((*self.ids, *self._special), key=len)) > _LONGEST_TOKEN:
            raise RefusedError(
                f"{self._label}: its tokenizer has a token of {len(longest):,} characters ({shown(longest)}), and the "
                f"limit is {_LONGEST_TOKEN:,}. {_COPY}"
            )

    def _drop_remote_code(self) -> None:
        if not self._settings.pop("auto_map", None):
            return
        if "tokenizer.json" not in self.files:
            raise RefusedError(
                f"{self._label}: {_SETTINGS} needs remote code (auto_map), which is never run. Add a tokenizer.json."
            )
        self._settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        self.files[_SETTINGS] = encode(self._settings)

    def _drop_paths(self) -> None:
        """Old saves name files on their author's machine, and transformers may open those in place of the copies."""
        kept = {key: value for key, value in self._settings.items() if not key.endswith(("_file", "_files"))}
        if len(kept) < len(self._settings):
            self.files[_SETTINGS] = encode(kept)

    def _vocabulary(self) -> dict[str, int]:
        if "tokenizer.json" in self.files:
            return self._from_tokenizer_json()
        if name := next((name for name in _SENTENCEPIECE if name in self.files), None):
            return self._from_sentencepiece(name)
        if "vocab.json" in self.files and "merges.txt" in self.files:
            return self._checked("vocab.json", self._object("vocab.json"))
        if "vocab.txt" in self.files:
            lines = self.files["vocab.txt"].decode(errors="replace").removesuffix("\n").split("\n")
            return {token: number for number, token in enumerate(lines)}
        found = (
            "vocab.json but no merges.txt"
            if "vocab.json" in self.files
            else "no tokenizer.json, tokenizer.model or vocab.json"
        )
        raise RefusedError(f"{self._label} has no tokenizer: it has {found}. {_COPY}")

    def _from_tokenizer_json(self) -> dict[str, int]:
        document = self._object("tokenizer.json")
        try:
            vocabulary = document["model"]["vocab"]
            if isinstance(vocabulary, list):
                vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
            added = {token["content"]: token["id"] for token in document.get("added_tokens") or []}
            self._added |= set(added)
            self._special |= _marked_special(document.get("added_tokens") or [])
            return self._checked("tokenizer.json", vocabulary | added)
        except (LookupError, TypeError):
            raise self._unreadable("tokenizer.json") from None

    def _from_sentencepiece(self, name: str) -> dict[str, int]:
        from sentencepiece import SentencePieceProcessor

        try:
            model = SentencePieceProcessor()
            model.LoadFromSerializedProto(self.files[name])
            return self._checked(name, {model.id_to_piece(number): number for number in range(model.get_piece_size())})
        except (RuntimeError, ValueError):
            raise self._unreadable(name) from None

    def _added_elsewhere(self) -> list[str]:
        """The tokens that transformers adds on loading, in the order in which it does."""
        try:
            listed = self._settings.get("added_tokens_decoder") or {}
            added = {token["content"]: int(number) for number, token in listed.items()}
            self._special |= _marked_special(listed.values())
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self._unreadable(_SETTINGS) from None
        if not added and (legacy := self._object("added_tokens.json")):
            added = self._checked("added_tokens.json", legacy)
        return sorted((token for token in added if isinstance(token, str)), key=added.__getitem__)

    def _add(self, tokens: list[str]) -> None:
        self._added |= set(tokens)
        new = [token for token in tokens if token not in self.ids]
        self.ids |= {token: number for number, token in enumerate(new, max(self.ids.values()) + 1)}

    def _checked(self, name: str, ids: dict[Any, Any]) -> dict[str, int]:
        if set(map(type, ids)) != {str} or set(map(type, ids.values())) != {int}:
            raise self._unreadable(name)
        return ids

    def _object(self, name: str) -> dict[str, Any]:
        return parse_object(self._label, name, self.files.get(name, b"{}"))

    def _unreadable(self, name: str) -> RefusedError:
        return RefusedError(f"{self._label}: {name} holds no vocabulary that can be read. {_COPY}")


def token_text(token: Any) -> str | None:
    """Return the text of a token that a settings file gives as a string or as an object."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_tokens(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the tokens under keys such as `pad_token` and `additional_special_tokens`."""
    for key, value in settings.items():
        if key.endswith("_token"):
            yield from filter(None, [token_text(value)])
        elif key.endswith("_special_tokens") and isinstance(value, list | dict):
            yield from filter(None, map(token_text, value.values() if isinstance(value, dict) else value))


def _marked_special(tokens: Iterable[dict[str, Any]]) -> set[str]:
    return {text for token in tokens if token.get("special") and (text := token_text(token))}
