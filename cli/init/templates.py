"""Derives the five templates and the stop words from a chat template, by what it writes around sentinels."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from pydantic import ValidationError

from cli.init.sandbox import TemplateError, render_all
from submission.spec import Formatter

# A control token, as models spell them.
_CONTROL = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,30}\]"
_PIECE = re.compile(rf"{_CONTROL}|.", re.DOTALL)
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# Each letter is a turn; a final > asks for the prompt that starts the model's reply.
_CHATS = ("uauau>", "uau", "uaua", "suau>", "ssuau>")


class Wrapper(NamedTuple):
    before: str
    after: str

    def around(self, placeholder: str) -> str:
        return f"{self.before}{{{placeholder}}}{self.after}"


@dataclass(frozen=True)
class Derived:
    formatter: Formatter
    stopping_words: tuple[str, ...]
    notes: tuple[str, ...]


def derive(template: str, special_tokens: dict[str, str]) -> Derived:
    """`special_tokens` are the template's variables, such as `eos_token`. Raises TemplateError."""
    texts = render_all(template, {chat: special_tokens | _context(chat) for chat in _CHATS})
    gaps = {chat: found for chat, text in texts.items() if (found := _gaps(chat, text))}
    if "uauau>" not in gaps:
        raise TemplateError("does not write each message of a plain chat once, in order")
    user, bot, response = _turns(gaps)
    memory, prompt, notes = _openers(gaps, user)
    between = gaps["uauau>"][1:-1]
    if between[:2] != between[2:]:
        notes.append("The chat template treats some turns differently from others; these follow its later turns.")
    try:
        formatter = Formatter(
            memory_template=memory.around("memory"),
            prompt_template=prompt.around("prompt"),
            bot_template=bot.around("message"),
            user_template=user.around("message"),
            response_template=response,
            truncate_by_message=True,
        )
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise TemplateError(f"gives a {first['loc'][0]} that cannot be used ({reason})") from None
    return Derived(formatter, _stop_words(user, bot), tuple(notes))


def _sentinel(index: int) -> str:
    """Survives trimming, escaping and a change of case, and no real template holds it."""
    return f"73910468250{index}7"


def _context(chat: str) -> dict[str, Any]:
    messages = [{"role": _ROLES[turn], "content": _sentinel(i)} for i, turn in enumerate(chat.rstrip(">"))]
    # A reply of a few dozen tokens has no room for reasoning.
    return {"messages": messages, "add_generation_prompt": chat.endswith(">"), "enable_thinking": False}


def _gaps(chat: str, text: str) -> list[str] | None:
    """What stands before, between and after the messages, if each is there once and in order."""
    sentinels = [_sentinel(index) for index in range(len(chat.rstrip(">")))]
    parts = re.split(f"({'|'.join(sentinels)})", text)
    return parts[::2] if parts[1::2] == sentinels else None


def _turns(gaps: dict[str, list[str]]) -> tuple[Wrapper, Wrapper, str]:
    """A gap holds the end of one turn and the start of the next. A chat that stops there shows where the seam is."""
    *_, user_to_bot, bot_to_user, ending = gaps["uauau>"]
    user_after = _shared_start(user_to_bot, ending, gaps.get("uau", [ending])[-1])
    controls = list(re.finditer(_CONTROL, user_after))
    if user_after == ending and len(controls) > 1:
        # Some templates open the reply at the end of every user turn, whether asked to or not.
        user_after = user_after[: controls[1].start()]
    bot_after = _shared_start(bot_to_user, gaps.get("uaua", [""])[-1])
    if (opening := ending.removeprefix(user_after)) and gaps.get("uaua", [""])[-1].endswith(opening):
        # Others open it at the end of every chat.
        bot_after = _shared_start(bot_to_user, gaps["uaua"][-1].removesuffix(opening))
    user = Wrapper(bot_to_user.removeprefix(bot_after), user_after)
    return user, Wrapper(user_to_bot.removeprefix(user_after), bot_after), ending.removeprefix(user_after)


def _openers(gaps: dict[str, list[str]], user: Wrapper) -> tuple[Wrapper, Wrapper, list[str]]:
    """Memory and prompt each get a whole turn, because the prompt can be cut away while the memory stays."""
    one, two = gaps.get("suau>"), gaps.get("ssuau>")
    if not (one and user.before and one[1].endswith(user.before)):
        note = "This model has no system turn, so the memory and the prompt are written as the user's turns."
        return Wrapper(gaps["uauau>"][0], user.after), user, [note]
    memory = Wrapper(one[0], one[1].removesuffix(user.before))
    if two and two[2] == one[1] and two[1].startswith(memory.after) and two[1] != memory.after:
        return memory, Wrapper(two[1].removeprefix(memory.after), memory.after), []
    return memory, user, []


def _stop_words(user: Wrapper, bot: Wrapper) -> tuple[str, ...]:
    """What ends the bot's turn and, should the model skip that, what opens the user's."""
    words = [found[0] for text in (bot.after, user.before) if (found := re.search(_CONTROL, text))]
    if user.before.strip() and not re.search(_CONTROL, user.before):
        # Plain words such as "User:" count only at the start of a line, where the template puts them there.
        lead = "\n" if (bot.after + user.before).removesuffix(user.before.lstrip()).endswith("\n") else ""
        words.append(lead + user.before.strip()[:100])
    return tuple(dict.fromkeys(words)) or ("\n",)


def _shared_start(*texts: str) -> str:
    """By whole control tokens: `<|end|>` and `<|user|>` share nothing."""
    columns = zip(*(_PIECE.findall(text) for text in texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
