"""The five templates and the stop words that match a Jinja chat template, found by rendering placeholders."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from pydantic import ValidationError

from submission.chat.sandbox import RejectionError, Template, TemplateError
from submission.spec import Formatter

_CPU_SECONDS = 5
# A control token, such as <|im_end|> or [INST].
_CONTROL_TOKEN = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,30}\]"
_TOKEN_OR_CHARACTER = re.compile(rf"{_CONTROL_TOKEN}|.", re.DOTALL)
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# The chats to render. Each letter is a turn's role, and a final > sets add_generation_prompt.
_CHATS = ("uauau>", "uau", "uaua", "suau>", "ssuau>")


class _TurnWrapper(NamedTuple):
    """The text before and after a message of one role."""

    before: str
    after: str

    def around(self, placeholder: str) -> str:
        return f"{self.before}{{{placeholder}}}{self.after}"


@dataclass(frozen=True)
class DerivedTemplates:
    formatter: Formatter
    stopping_words: tuple[str, ...]
    notes: tuple[str, ...]


def derive_templates(template: str, special_tokens: dict[str, str]) -> DerivedTemplates:
    """Raises `TemplateError` if none match. `special_tokens` are template variables such as `eos_token`."""
    texts = _render_all(template, {chat: special_tokens | _template_context(chat) for chat in _CHATS})
    gaps = {chat: found for chat, text in texts.items() if (found := _gaps(chat, text))}
    if "uauau>" not in gaps:
        raise TemplateError("does not write each message of a plain chat once, in order")
    user, bot, response = _turn_wrappers(gaps)
    memory, prompt, notes = _system_wrappers(gaps, user)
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
    return DerivedTemplates(formatter, _stop_words(user, bot), tuple(notes))


def _render_all(template: str, contexts: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Renders the template with each context. Contexts that it rejects are left out, unless it rejects them all."""
    texts, rejections = {}, []
    with Template(template, {}) as sandboxed, sandboxed.renderer(_CPU_SECONDS) as render:
        for name, context in contexts.items():
            try:
                texts[name] = render(context)
            except RejectionError as error:
                rejections.append(error)
    if rejections and not texts:
        raise rejections[0]
    return texts


def _sentinel(index: int) -> str:
    """Returns a placeholder that survives trimming, escaping and a change of case, and that no template contains."""
    return f"73910468250{index}7"


def _template_context(chat: str) -> dict[str, Any]:
    messages = [{"role": _ROLES[turn], "content": _sentinel(i)} for i, turn in enumerate(chat.rstrip(">"))]
    # A reply of a few dozen tokens has no room for reasoning.
    return {"messages": messages, "add_generation_prompt": chat.endswith(">"), "enable_thinking": False}


def _gaps(chat: str, text: str) -> list[str] | None:
    """Returns the text before, between and after the messages, or None unless each appears once and in order."""
    sentinels = [_sentinel(index) for index in range(len(chat.rstrip(">")))]
    parts = re.split(f"({'|'.join(sentinels)})", text)
    return parts[::2] if parts[1::2] == sentinels else None


def _turn_wrappers(gaps: dict[str, list[str]]) -> tuple[_TurnWrapper, _TurnWrapper, str]:
    """Returns the user's and the bot's wrappers, and the text that opens a reply.

    A gap holds the end of one turn and the start of the next. A chat that stops there shows where they meet.
    """
    *_, user_to_bot, bot_to_user, ending = gaps["uauau>"]
    user_after = _common_prefix(user_to_bot, ending, gaps.get("uau", [ending])[-1])
    controls = list(re.finditer(_CONTROL_TOKEN, user_after))
    if user_after == ending and len(controls) > 1:
        # Some templates open the reply at the end of every user turn, whether asked to or not.
        user_after = user_after[: controls[1].start()]
    bot_after = _common_prefix(bot_to_user, gaps.get("uaua", [""])[-1])
    if (opening := ending.removeprefix(user_after)) and gaps.get("uaua", [""])[-1].endswith(opening):
        # Others open it at the end of every chat.
        bot_after = _common_prefix(bot_to_user, gaps["uaua"][-1].removesuffix(opening))
    user = _TurnWrapper(bot_to_user.removeprefix(bot_after), user_after)
    return user, _TurnWrapper(user_to_bot.removeprefix(user_after), bot_after), ending.removeprefix(user_after)


def _system_wrappers(gaps: dict[str, list[str]], user: _TurnWrapper) -> tuple[_TurnWrapper, _TurnWrapper, list[str]]:
    """Returns the memory's and the prompt's wrappers, and notes. Each is a whole turn, as the prompt may be cut."""
    one, two = gaps.get("suau>"), gaps.get("ssuau>")
    if not (one and user.before and one[1].endswith(user.before)):
        note = "This model has no system turn, so the memory and the prompt are written as the user's turns."
        return _TurnWrapper(gaps["uauau>"][0], user.after), user, [note]
    memory = _TurnWrapper(one[0], one[1].removesuffix(user.before))
    if two and two[2] == one[1] and two[1].startswith(memory.after) and two[1] != memory.after:
        return memory, _TurnWrapper(two[1].removeprefix(memory.after), memory.after), []
    return memory, user, []


def _stop_words(user: _TurnWrapper, bot: _TurnWrapper) -> tuple[str, ...]:
    """Returns what ends the bot's turn and, in case the model skips that, what opens the user's."""
    words = [found[0] for text in (bot.after, user.before) if (found := re.search(_CONTROL_TOKEN, text))]
    if user.before.strip() and not re.search(_CONTROL_TOKEN, user.before):
        # Plain words such as "User:" count only at the start of a line, where the template puts them there.
        lead = "\n" if (bot.after + user.before).removesuffix(user.before.lstrip()).endswith("\n") else ""
        words.append(lead + user.before.strip()[:100])
    return tuple(dict.fromkeys(words)) or ("\n",)


def _common_prefix(*texts: str) -> str:
    """Returns the common prefix in whole control tokens: `<|end|>` and `<|user|>` share nothing."""
    columns = zip(*(_TOKEN_OR_CHARACTER.findall(text) for text in texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
