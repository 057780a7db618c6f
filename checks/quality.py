"""Judges the model and its tokenizer on fixed texts. The figures are the same every time, so a miss is final."""

from contextlib import suppress
from dataclasses import dataclass, field

from checks import explain
from checks.client import Client, RequestError, Score, one_line
from checks.conversations import FIXED_TEXT
from checks.dialogues import DIALOGUES, ROUND_TRIP
from checks.explain import Problem
from checks.results import Quality
from submission.settings.gate import Gate

# Templates that cost this much more than the model's own get a warning.
FAR_WORSE = 1.2
# Plain text gives a model nothing to copy, so its budget is this much larger.
_PLAIN_ROOM = 1.5

OLDER_PREDICTOR = "Note: the predictor is from an older image, so only the perplexity judges its quality."
_SMALL_WINDOW = (
    "Note: the gate's dialogues do not fit max_input_tokens, or the templates alter them. So the model is judged on "
    "plain text, and not against the version before."
)
_WEIGHTS = (
    "The weights are damaged, or do not belong with this config.json or tokenizer: check the merge. "
    "If `profile: none` passes, use a milder profile."
)
_REPAIRED = "This version of transformers repairs that while it loads, but what else reads the file garbles text."
_OWN_TEMPLATE = "set `formatter: {chat_template: true}`"


@dataclass
class Assessment:
    perplexity: float | None = None
    # None from a predictor that measures only the perplexity.
    quality: Quality | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


async def assess(client: Client, gate: Gate, before: float | None) -> Assessment:
    """`before` is the bits for each byte of the version that this one replaces. Raises `RequestError`."""
    plain = await client.score({"text": FIXED_TEXT}, gate.timeout)
    found = Assessment(plain.perplexity)
    if plain.whole is None:
        found.notes += [OLDER_PREDICTOR] * gate.has_newer_rules
    else:
        if gate.rule("round_trip"):
            found.problems += _round_trip(await client.score({"text": ROUND_TRIP, "as_saved": True}, gate.timeout))
        found.quality = await _measure(client, gate.timeout, plain, before)
        found.notes += _notes(found.quality)
    model = _model_problems(gate, found.quality) if found.quality else []
    if gate.max_perplexity is not None and not (plain.perplexity and plain.perplexity <= gate.max_perplexity):
        lost = explain.perplexity(gate, plain.perplexity)
        model = [Problem(lost.finding, ()), *model] if model else [lost]
    # A tokenizer that loses text explains whatever else is wrong.
    found.problems = found.problems or model
    return found


async def bits_per_byte(client: Client, timeout: float, own_template: bool = False) -> Score:
    request = {"conversations": [each.model_dump() for each in DIALOGUES], "chat_template": own_template}
    return await client.score(request, timeout)


async def _measure(client: Client, timeout: float, plain: Score, before: float | None) -> Quality:
    said = await bits_per_byte(client, timeout)
    if not said.whole:
        return Quality(fits=False, plain=plain.bits_per_byte)
    quality = Quality(bits_per_byte=said.bits_per_byte, plain=plain.bits_per_byte, before=before)
    if said.unused_chat_template:
        with suppress(RequestError):  # nobody has tried that template, and nothing depends on it
            own = await bits_per_byte(client, timeout, own_template=True)
            quality.own_template = own.bits_per_byte if own.whole else None
    return quality


def _round_trip(score: Score) -> list[Problem]:
    sent = ROUND_TRIP[-score.characters :]
    for reader, decoded, harm in (
        ("it", score.decoded, "Replies would be garbled in the same way."),
        ("tokenizer.json", score.decoded_as_saved, _REPAIRED),
    ):
        if decoded is not None and sent.split() != decoded.split():
            finding = (
                f"Broken tokenizer: {reader} turns `{one_line(sent)}` into `{one_line(decoded)}` (gate.round_trip)."
            )
            return [Problem(finding, (harm, "Copy the tokenizer's files from the base model."))]
    return []


def _model_problems(gate: Gate, quality: Quality) -> list[Problem]:
    figure, before = quality.bits_per_byte if quality.fits else quality.plain, quality.before
    budget, allowed = gate.rule("max_bits_per_byte"), gate.rule("max_quality_loss")
    budget = budget if quality.fits or budget is None else budget * _PLAIN_ROOM
    if budget is not None and (figure is None or figure > budget):
        finding = (
            f"Broken model: it needs {_bits(figure)} for each byte of the fixed "
            f"{'dialogues' if quality.fits else 'text'}, and the budget is {budget:g} (gate.max_bits_per_byte)."
        )
        return [Problem(finding, (_blame_templates(quality, budget) or _WEIGHTS,))]
    if allowed is not None and before and figure and figure > (limit := before * (1 + allowed)):
        finding = (
            f"Worse than the version that it replaces: it needs {_bits(figure)} for each byte of the fixed dialogues, "
            f"against {before:.3f}. That is {figure / before - 1:.0%} more, and the budget is {100 * allowed:g}% "
            "(gate.max_quality_loss)."
        )
        cause = _blame_templates(quality, limit) or "Check what changed: the weights, the profile or the templates."
        return [Problem(finding, (cause, "If the loss is meant, deploy it under a new id, as `slipway submit` does."))]
    return []


def _blame_templates(quality: Quality, limit: float) -> str | None:
    if quality.own_template and quality.own_template <= limit and _is_far_worse(quality):
        return f"With the model's own template it needs {quality.own_template:.3f}, so {_OWN_TEMPLATE}."
    return None


def _is_far_worse(quality: Quality) -> bool:
    return bool(quality.own_template and (quality.bits_per_byte or 0) > FAR_WORSE * quality.own_template)


def _notes(quality: Quality) -> list[str]:
    if not _is_far_worse(quality):
        return [] if quality.fits else [_SMALL_WINDOW]
    return [
        f"Warning: with these templates the model needs {_bits(quality.bits_per_byte)} for each byte, and with its own "
        f"{quality.own_template:.3f}. To use its own, {_OWN_TEMPLATE}."
    ]


def _bits(figure: float | None) -> str:
    return "no finite number of bits" if figure is None else f"{figure:.3f} bits"
