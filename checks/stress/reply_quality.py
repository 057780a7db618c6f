"""Checks of the replies that the stress check received: their likelihood under the model, leaked markup, and loops."""

import re
from collections import Counter

from checks.client import one_line
from checks.stress.messages import Problem
from checks.stress.results import RequestResult, bits_per_token
from submission.chat.control_tokens import CHAT_MARKER
from submission.prompts.prompt import Conversation
from submission.settings.gate import Gate
from submission.spec import GenerationParams

# A reply counts as looping if one repeated fragment makes up this share of it.
LOOP_SHARE = 0.4

# How tokenizers spell a space, a line break and a byte, before decoding.
_UNDECODED_TOKEN = re.compile(r"[Ġ▁][A-Za-z]{2}|ĊĊ|<0x[0-9A-F]{2}>")
_MIN_LEAKED_LINE_LENGTH = 3
# A reply's first tokens are its least certain, so the budget allows for this many extra tokens, to spare short replies.
_SPARE_TOKENS = 12


def find_leaked_markup(reply: str, prompt: str, conversation: Conversation) -> str:
    """Returns the first template or tokenizer markup in the reply that is not from the conversation, if any."""
    messages = (turn.message for turn in conversation.chat_history)
    chat_text = "\n".join([conversation.memory, conversation.prompt or "", *messages])
    markup = [match[0] for pattern in (CHAT_MARKER, _UNDECODED_TOKEN) for match in pattern.finditer(reply)]
    prompt_lines = [line.strip() for line in CHAT_MARKER.sub("\n", prompt).split("\n")]
    user = f"{conversation.user_name}:"
    for line in map(str.strip, reply.split("\n")[1:]):
        if line.startswith(user) and any(other.startswith(user) for other in prompt_lines):
            markup.append(user)
        elif len(line) >= _MIN_LEAKED_LINE_LENGTH and line in prompt_lines:
            markup.append(line)
    return next((one_line(each, 60) for each in markup if each not in chat_text), "")


def reply_problems(gate: Gate, params: GenerationParams, results: list[RequestResult]) -> list[Problem]:
    """Checks the replies that come with a likelihood. Those of an older predictor have none, and are skipped."""
    replies = [result for result in results if result.bits is not None]
    found = _bits_problem(gate, params, replies), _leak_problem(gate, replies), _loop_problem(gate, params, replies)
    return [problem for problem in found if problem]


def _bits_problem(gate: Gate, params: GenerationParams, replies: list[RequestResult]) -> Problem | None:
    budget, bits = gate.quality_budget("max_reply_bits"), bits_per_token(replies)
    tokens = sum(reply.reply_tokens for reply in replies)
    if budget is None or bits is None or bits * tokens <= budget * (tokens + _SPARE_TOKENS):
        return None
    finding = (
        f"Unlikely replies: the model itself needs {bits:.1f} bits for each token that it wrote, and the budget is "
        f"{budget:g} (gate.max_reply_bits)."
    )
    changes = [f"lower temperature ({params.temperature:g})"] if params.temperature > 1 else []
    changes += [
        f"bring {name} ({value:g}) nearer to 0"
        for name in ("presence_penalty", "frequency_penalty")
        if abs(value := getattr(params, name)) > 0.5
    ]
    if not 0 < params.top_k <= 40:
        changes.append(f"set top_k ({params.top_k}) to about 40, or min_p ({params.min_p:g}) to 0.05")
    sampling_advice = f"The sampling is too random: {', or '.join(changes)}."
    return Problem(finding, (sampling_advice if changes else "Check the weights and the templates.",))


def _leak_problem(gate: Gate, replies: list[RequestResult]) -> Problem | None:
    budget, leaks = gate.quality_budget("max_leak_rate"), Counter(reply.leak for reply in replies if reply.leak)
    if budget is None or leaks.total() <= budget * len(replies):
        return None
    most_common = leaks.most_common(1)[0][0]
    finding = (
        f"Markup in the replies: {leaks.total()} of {len(replies)} hold text such as `{most_common}`, and the "
        f"budget is {100 * budget:g}% (gate.max_leak_rate)."
    )
    advice = (
        "The tokenizer does not decode its own tokens. Copy its files from the base model."
        if _UNDECODED_TOKEN.fullmatch(most_common)
        else "Add that text to stopping_words, or use the templates that the model was trained with (`slipway init`)."
    )
    return Problem(finding, (advice,))


def _loop_problem(gate: Gate, params: GenerationParams, replies: list[RequestResult]) -> Problem | None:
    """Checks for loops, which `max_reply_bits` misses because a model finds them very likely."""
    budget, loops = gate.quality_budget("max_loop_rate"), sum(reply.loops for reply in replies)
    if budget is None or loops <= budget * len(replies):
        return None
    finding = (
        f"Looping replies: {loops} of {len(replies)} repeat one fragment many times, and the budget is "
        f"{100 * budget:g}% (gate.max_loop_rate)."
    )
    advice = (
        f"Raise frequency_penalty ({params.frequency_penalty:g}), presence_penalty ({params.presence_penalty:g}) or "
        f"temperature ({params.temperature:g})."
    )
    return Problem(finding, (advice,))
