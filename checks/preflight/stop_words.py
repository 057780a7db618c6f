"""The stop words of a Jinja chat template, inferred from what it writes around placeholder messages."""

import re
from contextlib import closing
from itertools import takewhile
from typing import Any

from submission.chat.sandbox import RenderError, SandboxedTemplate, TemplateError

_CPU_SECONDS = 5
# A control token, such as <|im_end|> or [INST].
_CONTROL_TOKEN = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,30}\]"
_TOKEN_OR_CHARACTER = re.compile(rf"{_CONTROL_TOKEN}|.", re.DOTALL)
_ROLES = {"u": "user", "a": "assistant"}
# The chats to render. Each letter is a turn's role, and a final > sets add_generation_prompt.
_CHATS = ("uauau>", "uau", "uaua")


def infer_stop_words(template: str, special_tokens: dict[str, str]) -> tuple[str, ...]:
    """Returns what ends the bot's turn and, in case the model skips that, what opens the user's.

    `special_tokens` are template variables such as `eos_token`. Raises `TemplateError`.
    """
    texts = _render_all(template, {chat: special_tokens | _template_context(chat) for chat in _CHATS})
    gaps = {chat: found for chat, text in texts.items() if (found := _gaps(chat, text))}
    if "uauau>" not in gaps:
        raise TemplateError("does not write each message of a plain chat once, in order")
    bot_end, user_start = _split_bot_to_user(gaps)
    words = [match[0] for text in (bot_end, user_start) if (match := re.search(_CONTROL_TOKEN, text))]
    if user_start.strip() and not re.search(_CONTROL_TOKEN, user_start):
        # Plain words such as "User:" count only at the start of a line, if the template writes them there.
        lead = "\n" if (bot_end + user_start).removesuffix(user_start.lstrip()).endswith("\n") else ""
        words.append(lead + user_start.strip()[:100])
    return tuple(dict.fromkeys(words)) or ("\n",)


def _render_all(template: str, contexts: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Renders the template with each context. Contexts that it rejects are left out, unless it rejects them all."""
    texts, rejections = {}, []
    with closing(SandboxedTemplate(template, {})) as sandboxed, sandboxed.renderer(_CPU_SECONDS) as render:
        for name, context in contexts.items():
            try:
                texts[name] = render(context)
            except RenderError as error:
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


def _split_bot_to_user(gaps: dict[str, list[str]]) -> tuple[str, str]:
    """Returns the text that ends the bot's turn, and the text that starts the user's next one.

    A gap holds the end of one turn and the start of the next. A chat that ends after the first shows where to split it.
    """
    *_, user_to_bot, bot_to_user, ending = gaps["uauau>"]
    user_end = _common_prefix(user_to_bot, ending, gaps.get("uau", [ending])[-1])
    controls = list(re.finditer(_CONTROL_TOKEN, user_end))
    if user_end == ending and len(controls) > 1:
        # Some templates open the reply at the end of every user turn, whether asked to or not.
        user_end = user_end[: controls[1].start()]
    bot_end = _common_prefix(bot_to_user, gaps.get("uaua", [""])[-1])
    if (opening := ending.removeprefix(user_end)) and gaps.get("uaua", [""])[-1].endswith(opening):
        # Other templates open the reply at the end of every chat.
        bot_end = _common_prefix(bot_to_user, gaps["uaua"][-1].removesuffix(opening))
    return bot_end, bot_to_user.removeprefix(bot_end)


def _common_prefix(*texts: str) -> str:
    """Returns the common prefix in whole control tokens: `<|end|>` and `<|user|>` share nothing."""
    columns = zip(*(_TOKEN_OR_CHARACTER.findall(text) for text in texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
