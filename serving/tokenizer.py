"""A model's tokenizer that resists prompt injection: only templates, never users, can produce control tokens."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from submission.chat.control_tokens import is_control_token
from submission.errors import RefusedError
from submission.prompts.tagged_text import TaggedText, Tokens

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Aliases for control tokens are taken from Unicode's last private-use plane.
_FIRST_ALIAS, _ALIAS_FILLER = 0x100000, "\U0010fffd"


@dataclass(frozen=True)
class TokenizerDescription:
    """A tokenizer as `AutoTokenizer` loads it. An engine sends it to its predictors, which so need no transformers."""

    # The text of a tokenizer.json.
    backend: str
    # The special tokens by the names that a chat template uses, such as `eos_token`.
    special_tokens: dict[str, str]
    chat_template: str
    splits_special_tokens: bool
    # A token to prepend to each text, if `backend` prepends none.
    opens_with: str | None
    # The number of the model's embeddings.
    size: int | None


class ModelTokenizer:
    """Wraps a `tokenizers.Tokenizer`.

    `add_closing_tokens` appends tokens such as [SEP], which a classifier needs and a prompt must not have. `size` is
    the number of the model's embeddings; an added token beyond them, often a pad token, is encoded as text. Added
    tokens that appear as markup in `templates` count as control tokens.
    """

    def __init__(
        self,
        backend: Tokenizer,
        *,
        bos: str | None = None,
        add_closing_tokens: bool = False,
        size: int | None = None,
        templates: Sequence[str] = (),
        chat_template: str = "",
        named_tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.chat_template, self.named_tokens = chat_template, named_tokens or {}
        backend.no_truncation()
        backend.no_padding()
        self._backend, self.size = backend, size or backend.get_vocab_size()
        added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.special_tokens = {index: token.content for index, token in added.items() if token.special}
        self.added_tokens = frozenset(token.content for token in added.values())
        self._control = {
            index: token.content
            for index, token in added.items()
            if index >= self.size or is_control_token(token.content, token.special, (*templates, chat_template))
        }
        self._opening, closing = _surrounding_tokens(backend)
        if not self._opening and bos and (bos_id := backend.token_to_id(bos)) is not None:
            self._opening = [bos_id]
        self._closing = closing if add_closing_tokens else []
        if (largest := max([0, *self._opening, *self._closing])) >= self.size:
            raise RefusedError(
                f"The tokenizer adds the token id {largest:,} to every text, but the model has only {self.size:,} "
                "embeddings. Upload the tokenizer that the model was trained with."
            )
        self._anchor = self._encode_raw("a").ids  # stands in for the prompt in `decode_continuation`
        self._anchor_length = len(backend.decode(self._anchor))

    @classmethod
    def from_description(
        cls, description: TokenizerDescription, *, add_closing_tokens: bool = False, templates: Sequence[str] = ()
    ) -> "ModelTokenizer":
        try:
            backend = Tokenizer.from_str(description.backend)
        except Exception as error:  # tokenizers raises nothing more specific
            raise RefusedError(f"The model's tokenizer cannot be read: {error}") from None
        backend.encode_special_tokens = description.splits_special_tokens
        return cls(
            backend,
            bos=description.opens_with,
            add_closing_tokens=add_closing_tokens,
            size=description.size,
            templates=templates,
            chat_template=description.chat_template,
            named_tokens=description.special_tokens,
        )

    def without_special_tokens(self) -> "ModelTokenizer":
        """Returns a copy that adds no BOS or other token around a text."""
        other = copy(self)
        other._opening, other._closing = [], []
        return other

    @property
    def controls(self) -> list[str]:
        return list(self._control.values())

    @property
    def num_surrounding_tokens(self) -> int:
        return len(self._opening) + len(self._closing)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def token_id(self, token: str) -> int | None:
        index: int | None = self._backend.token_to_id(token)
        return index

    def encode(self, text: TaggedText) -> Tokens:
        encoding = self._encode_raw(text.string)
        ids, offsets = encoding.ids, encoding.offsets
        from_template, needs_aliases = self._classify_controls(text, ids, offsets)
        starts = [start for start, _ in offsets]
        if needs_aliases:
            ids, starts = self._encode_aliased(text, from_template)
        opening = [] if ids[: len(self._opening)] == self._opening else self._opening
        return Tokens([*opening, *ids, *self._closing], [-1] * len(opening) + starts + [len(text)] * len(self._closing))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Returns the text that `ids` add to a prompt. SentencePiece would drop their first space if decoded alone."""
        text: str = self._backend.decode([*self._anchor, *ids], skip_special_tokens=False)
        return text[self._anchor_length :]

    def _encode_raw(self, string: str) -> Encoding:
        return self._backend.encode(string, add_special_tokens=False)

    def _classify_controls(
        self, text: TaggedText, ids: list[int], offsets: list[tuple[int, int]]
    ) -> tuple[dict[int, int], bool]:
        """Returns the control tokens that templates wrote, by character offset, and whether any must become text."""
        from_template, needs_aliases = {}, False
        for index, (start, end) in zip(ids, offsets, strict=True):
            if (content := self._control.get(index)) is None:
                continue
            # The offsets may include whitespace that the token strips.
            found = text.string.find(content, start, end)
            if index >= self.size:
                needs_aliases = True
            elif found >= 0 and not text.is_untrusted(found, found + len(content)):
                from_template[found] = index
            elif found >= 0 or index != self._unknown_id:
                needs_aliases = needs_aliases or text.is_untrusted(start, end)
        return from_template, needs_aliases

    def _encode_aliased(self, text: TaggedText, from_template: dict[int, int]) -> tuple[list[int], list[int]]:
        """Encodes with the templates' control tokens replaced by aliases, so that those a user typed become text.

        Encoding the stretches between control tokens one by one would not work: SentencePiece starts each with a space.
        """
        aliased, aliases, real_ids = self._alias_tokenizer
        characters = list(text.string)
        for start, index in from_template.items():
            characters[start : start + len(aliases[index])] = aliases[index]
        encoding = aliased.encode("".join(characters), add_special_tokens=False)
        ids, starts = [], []
        for aliased_index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            index = real_ids.get(aliased_index, aliased_index)
            genuine = index not in aliases or any(from_template.get(offset) == index for offset in range(start, end))
            # Otherwise a user typed an alias, or the base vocabulary also contains the control token.
            token_ids = [index] if genuine or index == self._unknown_id else self._spell_out(text.string[start:end])
            ids += token_ids
            starts += [start] * len(token_ids)
        return ids, starts

    def _spell_out(self, string: str) -> list[int]:
        return [index for letter in string for index in self._encode_raw(letter).ids if index not in self._control]

    @cached_property
    def _unknown_id(self) -> int | None:
        """Returns the id of the unknown token, a control token that ordinary text can produce."""
        ids = self._encode_raw("\U000f0000 \U00013000").ids  # characters that vocabularies lack
        return next((index for index in ids if index in self._control and index < self.size), None)

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, str], dict[int, int]]:
        """Returns a copy with same-length aliases for control tokens, each id's alias, and a map back to real ids."""
        aliases = {
            index: chr(_FIRST_ALIAS + number).ljust(len(content), _ALIAS_FILLER)
            for number, (index, content) in enumerate(self._control.items())
        }
        document = json.loads(self._backend.to_str())
        added, document["added_tokens"], document["post_processor"] = document["added_tokens"], [], None
        for token in added:
            if token["id"] in aliases:
                token.update(content=aliases[token["id"]], normalized=False)
        aliased = Tokenizer.from_str(json.dumps(document))
        aliased.add_tokens([added_token(token) for token in added])
        ids = {token["content"]: token["id"] for token in added}
        real_ids = {index: ids[token.content] for index, token in aliased.get_added_tokens_decoder().items()}
        return aliased, aliases, real_ids


def added_token(token: dict[str, Any]) -> AddedToken:
    return AddedToken(token["content"], **{flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token})


def _surrounding_tokens(backend: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the token ids that the tokenizer adds before and after a text."""
    encoding = backend.encode("a", add_special_tokens=True)
    content = [position for position, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: content[0]], encoding.ids[content[-1] + 1 :]) if content else ([], [])
