"""Generated tokens become a reply: where it ends, and what of it is shown. Both engines use this."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby

from serving.tokenizer import ModelTokenizer
from submission.chat.thoughts import Thoughts

_BROKEN = "\ufffd"
_LONGEST_UNFINISHED_CHARACTER = 3
_SILENT_TOKENS = 4


@dataclass(frozen=True)
class Reply:
    text: str
    # Those that were generated, including the one that ended it.
    tokens: int
    # False if it ran into max_output_tokens.
    stopped: bool


@dataclass(frozen=True)
class ReplyReader:
    tokenizer: ModelTokenizer
    stop_words: Sequence[str]
    end_tokens: Collection[int]
    thoughts: Thoughts | None = None
    # A stop word that ends within this many tokens is text.
    min_tokens: int = 0

    def read(self, ids: Sequence[int]) -> Reply:
        """The reply, if `ids` are all there is. It holds no reasoning, stop word, special token or broken character."""
        ended = bool(ids) and ids[-1] in self.end_tokens
        pieces = self._pieces(ids[:-1] if ended else ids)
        early = len(_spelt(self._pieces(ids[: self.min_tokens])))
        if self.thoughts:
            start, end = self.thoughts.reply_in(_spelt(pieces))
            pieces, early = _between(pieces, start, end), max(0, early - start)
        # Stop words are sought twice: with special tokens spelt out, and in what is left without them.
        cut = self._first_stop(_spelt(pieces), early)
        shown = _shown(_between(pieces, 0, cut))
        second_cut = self._first_stop(shown, len(_shown(_between(pieces, 0, early))))
        return Reply(shown[:second_cut], len(ids), ended or cut is not None or second_cut is not None)

    def has_ended(self, ids: Sequence[int]) -> bool:
        """Whether the newest token ends the reply. Asked after every token, so it reads only the last few."""
        if ids[-1] in self.end_tokens or not self.stop_words:
            return ids[-1] in self.end_tokens
        start = max(0, len(ids) - self._reach)
        for _ in range(_LONGEST_UNFINISHED_CHARACTER):
            if start and self.tokenizer.continuation(ids[start:]).startswith(_BROKEN):
                start -= 1
            else:
                break
        return replace(self, thoughts=None, min_tokens=0).read(ids[start:]).stopped and self.read(ids).stopped

    def settled(self, reply: Reply) -> str:
        """Of a reply that goes on: all but an end that could begin a stop word or a thought."""
        text = reply.text
        starts = range(max(0, len(text) - max(map(len, self._endings), default=0)), len(text))
        held = next((start for start in starts if any(w.startswith(text[start:]) for w in self._endings)), len(text))
        return "" if self.thoughts and text[:held].isspace() else text[:held]

    @cached_property
    def _endings(self) -> set[str]:
        """A stop word may hold special tokens, which a reply does not show."""
        special = self.tokenizer.special.values()
        shown = (reduce(lambda word, token: word.replace(token, ""), special, word) for word in self.stop_words)
        return {*self.stop_words, *shown, *(self.thoughts.openings if self.thoughts else ())}

    @cached_property
    def _reach(self) -> int:
        """A stop word spans at most a token for each byte, and a few that show nothing."""
        return max(len(word.encode()) for word in self.stop_words) + _SILENT_TOKENS

    def stop_tokens(self) -> list[int]:
        """List the tokens that end a reply by themselves, end-of-text tokens first. No stop word ends a thought."""
        if self.thoughts and self.thoughts.pairs:
            return sorted(self.end_tokens)
        holding_a_stop = (i for i, text in self.tokenizer.special.items() if self._first_stop(text) is not None)
        embedded = {index for index in holding_a_stop if index < self.tokenizer.size}
        return [*sorted(self.end_tokens), *sorted(embedded.difference(self.end_tokens))]

    def read_text(self, text: str, tokens: int, stopped: bool, early: int = 0) -> Reply:
        """For a server that returns text without its tokens. The first `min_tokens` made `early` characters."""
        text = text.replace(_BROKEN, "")
        start, end = self.thoughts.reply_in(text) if self.thoughts else (0, None)
        text, early = text[start:end], max(0, early - start)
        cut = self._first_stop(text, early)
        text = text[:cut]
        for special in self.tokenizer.special.values():
            text = text.replace(special, "")
        return Reply(text[: self._first_stop(text, early)], tokens, stopped or cut is not None)

    def _pieces(self, ids: Sequence[int]) -> list[tuple[str, bool]]:
        """Runs of text, each with whether it is a special token's."""
        special = self.tokenizer.special
        return [
            ("".join(special[index] for index in run) if is_special else self._decode(list(run)), is_special)
            for is_special, run in groupby(ids, key=special.__contains__)
        ]

    def _decode(self, ids: list[int]) -> str:
        text = self.tokenizer.continuation(ids)
        if not text.endswith(_BROKEN):
            return text.replace(_BROKEN, "")
        # With byte fallback, an unfinished character also spoils the finished ones in the same run of bytes.
        shorter = (self.tokenizer.continuation(ids[:-n]) for n in range(1, _LONGEST_UNFINISHED_CHARACTER + 1))
        return max((option.replace(_BROKEN, "") for option in (text, *shorter)), key=len)

    def _first_stop(self, text: str, early: int = 0) -> int | None:
        """Of those that end after the first `early` characters."""
        places = (text.find(word, max(0, early - len(word) + 1)) for word in self.stop_words)
        return min((place for place in places if place >= 0), default=None)


def _spelt(pieces: list[tuple[str, bool]]) -> str:
    return "".join(text for text, _ in pieces)


def _shown(pieces: list[tuple[str, bool]]) -> str:
    return "".join(text for text, is_special in pieces if not is_special)


def _between(pieces: list[tuple[str, bool]], start: int, end: int | None) -> list[tuple[str, bool]]:
    kept, position = [], 0
    for text, is_special in pieces:
        kept.append((text[max(0, start - position) : None if end is None else max(0, end - position)], is_special))
        position += len(text)
    return kept
