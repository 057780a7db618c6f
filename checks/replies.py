"""Judges the replies that the check got: whether the model itself finds them likely, and whether they leak or loop."""

import re
from collections import Counter

from checks.client import one_line
from checks.explain import Problem
from checks.results import Result, bits_per_token
from submission.chat.controls import MARKER
from submission.prompts.prompt import Conversation
from submission.settings.gate import Gate
from submission.spec import GenerationParams

# Of a reply that began well, and then said one piece over and over.
LOOP_SHARE = 0.4

# How tokenizers spell a space, a line break and a byte, before decoding.
_UNDECODED = re.compile(r"[Ġ▁][A-Za-z]{2}|ĊĊ|<0x[0-9A-F]{2}>")
_SHORTEST_LINE = 3
# A reply's first tokens are its least certain, so a few short replies are given the room of this many more tokens.
_SPARE_TOKENS = 12


def leak_in(reply: str, prompt: str, conversation: Conversation) -> str:
    """The first thing in a reply that only a template or a tokenizer should hold. Empty if there is none."""
    said = "\n".join(
        [conversation.memory, conversation.prompt or "", *(turn.message for turn in conversation.chat_history)]
    )
    found = [match[0] for pattern in (MARKER, _UNDECODED) for match in pattern.finditer(reply)]
    written = [line.strip() for line in MARKER.sub("\n", prompt).split("\n")]
    user = f"{conversation.user_name}:"
    for line in map(str.strip, reply.split("\n")[1:]):
        if line.startswith(user) and any(other.startswith(user) for other in written):
            found.append(user)
        elif len(line) >= _SHORTEST_LINE and line in written:
            found.append(line)
    return next((one_line(each, 60) for each in found if each not in said), "")


def reply_problems(gate: Gate, params: GenerationParams, results: list[Result]) -> list[Problem]:
    """A predictor from an older image does not say how likely its replies are, and none of them is judged."""
    replies = [result for result in results if result.bits is not None]
    return list(
        filter(None, (_unlikely(gate, params, replies), _leaky(gate, replies), _looping(gate, params, replies)))
    )


def _unlikely(gate: Gate, params: GenerationParams, replies: list[Result]) -> Problem | None:
    budget, figure = gate.rule("max_reply_bits"), bits_per_token(replies)
    tokens = sum(reply.reply_tokens for reply in replies)
    if budget is None or figure is None or figure * tokens <= budget * (tokens + _SPARE_TOKENS):
        return None
    finding = (
        f"Unlikely replies: the model itself needs {figure:.1f} bits for each token that it wrote, and the budget is "
        f"{budget:g} (gate.max_reply_bits)."
    )
    changes = [f"lower temperature ({params.temperature:g})"] * (params.temperature > 1)
    changes += [
        f"bring {name} ({value:g}) nearer to 0"
        for name in ("presence_penalty", "frequency_penalty")
        if abs(value := getattr(params, name)) > 0.5
    ]
    changes += [f"set top_k ({params.top_k}) to about 40, or min_p ({params.min_p:g}) to 0.05"] * (
        not 0 < params.top_k <= 40
    )
    advice = (
        f"The sampling is too wild: {', or '.join(changes)}." if changes else "Check the weights and the templates."
    )
    return Problem(finding, (advice,))


def _leaky(gate: Gate, replies: list[Result]) -> Problem | None:
    budget, leaks = gate.rule("max_leak_rate"), Counter(reply.leak for reply in replies if reply.leak)
    if budget is None or leaks.total() <= budget * len(replies):
        return None
    commonest = leaks.most_common(1)[0][0]
    finding = (
        f"Markup in the replies: {leaks.total()} of {len(replies)} hold the likes of `{commonest}`, and the budget is "
        f"{100 * budget:g}% (gate.max_leak_rate)."
    )
    advice = (
        "The tokenizer does not decode its own tokens. Copy its files from the base model."
        if _UNDECODED.fullmatch(commonest)
        else "Add that to stopping_words, or use the templates that the model was trained with (`slipway init`)."
    )
    return Problem(finding, (advice,))


def _looping(gate: Gate, params: GenerationParams, replies: list[Result]) -> Problem | None:
    """A model finds a loop very likely, so `max_reply_bits` cannot see one."""
    budget, loops = gate.rule("max_loop_rate"), sum(reply.loops for reply in replies)
    if budget is None or loops <= budget * len(replies):
        return None
    finding = (
        f"Looping replies: {loops} of {len(replies)} say one piece over and over, and the budget is {100 * budget:g}% "
        "(gate.max_loop_rate)."
    )
    advice = (
        f"Raise frequency_penalty ({params.frequency_penalty:g}), presence_penalty ({params.presence_penalty:g}) or "
        f"temperature ({params.temperature:g})."
    )
    return Problem(finding, (advice,))
