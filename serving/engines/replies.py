"""Turns generated token ids into a reply: finds its end, and removes stop words, special tokens and reasoning."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby

from serving.tokenizer import ModelTokenizer
from submission.chat.reasoning import ReasoningParser

_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_PARTIAL_CHARACTER_TOKENS = 3  # a UTF-8 character has at most 4 bytes
_MAX_EMPTY_TOKENS = 4


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int  # the number generated, including the one that ended the reply
    stopped: bool  # False if the reply reached max_output_tokens


@dataclass(frozen=True)
class ReplyParser:
    tokenizer: ModelTokenizer
    stop_words: Sequence[str]
    end_tokens: Collection[int]
    reasoning: ReasoningParser | None = None
    # A stop word that ends within this many tokens does not stop the reply.
    min_tokens: int = 0

    def parse(self, ids: Sequence[int]) -> Reply:
        """Returns the reply that `ids` spell, without reasoning, stop words, special tokens or partial characters."""
        ended = bool(ids) and ids[-1] in self.end_tokens
        pieces = self._pieces(ids[:-1] if ended else ids)
        min_chars = len(_full_text(self._pieces(ids[: self.min_tokens])))
        if self.reasoning:
            start, end = self.reasoning.reply_span(_full_text(pieces))
            pieces, min_chars = _slice_pieces(pieces, start, end), max(0, min_chars - start)
        # Stop words are searched for twice: in the text with special tokens, and in the text without them.
        cut = self._first_stop(_full_text(pieces), min_chars)
        visible = _visible_text(_slice_pieces(pieces, 0, cut))
        second_cut = self._first_stop(visible, len(_visible_text(_slice_pieces(pieces, 0, min_chars))))
        return Reply(visible[:second_cut], len(ids), ended or cut is not None or second_cut is not None)

    def has_ended(self, ids: Sequence[int]) -> bool:
        """Checks whether the newest token ends the reply. It runs after each token, so it decodes only the last few."""
        if ids[-1] in self.end_tokens or not self.stop_words:
            return ids[-1] in self.end_tokens
        start = max(0, len(ids) - self._stop_word_span)
        for _ in range(_MAX_PARTIAL_CHARACTER_TOKENS):
            if start and self.tokenizer.decode_continuation(ids[start:]).startswith(_REPLACEMENT_CHARACTER):
                start -= 1
            else:
                break
        return replace(self, reasoning=None, min_tokens=0).parse(ids[start:]).stopped and self.parse(ids).stopped

    def find_end(self, ids: Sequence[int], checked: int = 0) -> int | None:
        """Returns the length at which the reply ends, if it does. It has not ended in the first `checked` tokens."""
        first = checked + 1
        # Most replies end at their last token or not at all, which one look at the others shows.
        if len(ids) > first and not self._has_stop(ids[:-1]):
            first = len(ids)
        return next((length for length in range(first, len(ids) + 1) if self.has_ended(ids[:length])), None)

    def _has_stop(self, ids: Sequence[int]) -> bool:
        """Checks for an end token or a stop word anywhere, even where it would not end the reply."""
        if any(map(self.end_tokens.__contains__, ids)):
            return True
        return bool(self.stop_words) and replace(self, reasoning=None, min_tokens=0).parse(ids).stopped

    def streamable_text(self, reply: Reply) -> str:
        """Returns an unfinished reply's text, less any suffix that could start a stop word or a reasoning marker."""
        text = reply.text
        starts = range(max(0, len(text) - max(map(len, self._markers), default=0)), len(text))
        held = next((start for start in starts if any(w.startswith(text[start:]) for w in self._markers)), len(text))
        return "" if self.reasoning and text[:held].isspace() else text[:held]

    @cached_property
    def _markers(self) -> set[str]:
        """Returns the stop words, with and without their special tokens, and the tags that open reasoning."""
        special = self.tokenizer.special_tokens.values()
        visible = (reduce(lambda word, token: word.replace(token, ""), special, word) for word in self.stop_words)
        return {*self.stop_words, *visible, *(self.reasoning.openings if self.reasoning else ())}

    @cached_property
    def _stop_word_span(self) -> int:
        """Returns the most tokens that a stop word can span: one for each byte, and a few that decode to nothing."""
        return max(len(word.encode()) for word in self.stop_words) + _MAX_EMPTY_TOKENS

    def stop_tokens(self) -> list[int]:
        """Returns the end-of-text tokens, followed by the special tokens that contain a stop word."""
        if self.reasoning and self.reasoning.tag_pairs:  # a stop word inside the reasoning must not end generation
            return sorted(self.end_tokens)
        with_stop_word = (i for i, text in self.tokenizer.special_tokens.items() if self._first_stop(text) is not None)
        in_vocabulary = {index for index in with_stop_word if index < self.tokenizer.size}
        return [*sorted(self.end_tokens), *sorted(in_vocabulary.difference(self.end_tokens))]

    def parse_text(self, text: str, tokens: int, stopped: bool, min_chars: int = 0) -> Reply:
        """Parses text from a server that returns no token ids. `min_chars` is the length of the first `min_tokens`."""
        text = text.replace(_REPLACEMENT_CHARACTER, "")
        start, end = self.reasoning.reply_span(text) if self.reasoning else (0, None)
        text, min_chars = text[start:end], max(0, min_chars - start)
        cut = self._first_stop(text, min_chars)
        text = text[:cut]
        for special in self.tokenizer.special_tokens.values():
            text = text.replace(special, "")
        return Reply(text[: self._first_stop(text, min_chars)], tokens, stopped or cut is not None)

    def _pieces(self, ids: Sequence[int]) -> list[tuple[str, bool]]:
        """Splits `ids` into runs of text, each with a flag that is true for special tokens."""
        special = self.tokenizer.special_tokens
        return [
            ("".join(special[index] for index in run) if is_special else self._decode(list(run)), is_special)
            for is_special, run in groupby(ids, key=special.__contains__)
        ]

    def _decode(self, ids: list[int]) -> str:
        text = self.tokenizer.decode_continuation(ids)
        if not text.endswith(_REPLACEMENT_CHARACTER):
            return text.replace(_REPLACEMENT_CHARACTER, "")
        # With byte fallback, an unfinished character also spoils the finished ones in the same run of bytes.
        shorter = (self.tokenizer.decode_continuation(ids[:-n]) for n in range(1, _MAX_PARTIAL_CHARACTER_TOKENS + 1))
        return max((option.replace(_REPLACEMENT_CHARACTER, "") for option in (text, *shorter)), key=len)

    def _first_stop(self, text: str, min_chars: int = 0) -> int | None:
        """Returns the index of the first stop word that ends after the first `min_chars` characters."""
        indices = (text.find(word, max(0, min_chars - len(word) + 1)) for word in self.stop_words)
        return min((index for index in indices if index >= 0), default=None)


def _full_text(pieces: list[tuple[str, bool]]) -> str:
    return "".join(text for text, _ in pieces)


def _visible_text(pieces: list[tuple[str, bool]]) -> str:
    return "".join(text for text, is_special in pieces if not is_special)


def _slice_pieces(pieces: list[tuple[str, bool]], start: int, end: int | None) -> list[tuple[str, bool]]:
    kept, position = [], 0
    for text, is_special in pieces:
        kept.append((text[max(0, start - position) : None if end is None else max(0, end - position)], is_special))
        position += len(text)
    return kept
