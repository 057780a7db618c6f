"""Checks of the model and its tokenizer on fixed texts. The scores are deterministic, so a failure is not retried."""

from contextlib import suppress
from dataclasses import dataclass, field

from checks.client import PredictorClient, RequestError, one_line
from checks.responses import ScoreBody
from checks.scoring_texts import DIALOGUES, PERPLEXITY_TEXT, ROUND_TRIP_TEXT
from checks.stress.messages import Problem
from checks.stress.results import Note, QualityScores
from submission.settings.gate import Gate

# Templates get a warning if their bits per byte exceed those of the model's own template by this factor.
_TEMPLATE_WARNING_FACTOR = 1.2
# Plain text gives a model nothing to copy, so its budget is larger by this factor.
_PLAIN_TEXT_BUDGET_FACTOR = 1.5

OLDER_PREDICTOR_NOTE = Note("the predictor is from an older image, so only the perplexity judges its quality.")
_SMALL_WINDOW_NOTE = Note(
    "the gate's dialogues do not fit max_input_tokens, or the templates alter them. So the model is judged on "
    "plain text, and not against the version before."
)
_WEIGHTS_ADVICE = (
    "The weights are damaged, or do not belong with this config.json or tokenizer: check the merge. "
    "If `profile: none` passes, use a milder profile."
)
_PERPLEXITY_ADVICE = (
    "Check that the weights and the tokenizer belong together. If `profile: none` passes, use a milder profile."
)
_REPAIR_NOTE = "This version of transformers repairs the file as it loads it, but other programs will garble text."
_OWN_TEMPLATE_ADVICE = "set `formatter: {chat_template: true}`"


@dataclass
class ModelAssessment:
    perplexity: float | None = None
    # None from a predictor that measures only the perplexity.
    quality: QualityScores | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


async def assess_model(client: PredictorClient, gate: Gate, previous_bits: float | None) -> ModelAssessment:
    """Scores the model. `previous_bits` is the bits per byte of the version that it replaces. Raises `RequestError`."""
    plain = await client.score({"text": PERPLEXITY_TEXT}, gate.timeout)
    assessment = ModelAssessment(plain.perplexity)
    if plain.whole is None:
        assessment.notes += [OLDER_PREDICTOR_NOTE] if gate.has_quality_rules else []
    else:
        if gate.quality_budget("round_trip"):
            assessment.problems += await _round_trip_problems(client, gate.timeout)
        assessment.quality = await _measure(client, gate.timeout, plain, previous_bits)
        assessment.notes += _notes(assessment.quality)
    model_problems = _model_problems(gate, assessment.quality) if assessment.quality else []
    if (budget := gate.max_perplexity) is not None and not (plain.perplexity and plain.perplexity <= budget):
        shown = "not a finite number" if plain.perplexity is None else f"{plain.perplexity:,.1f}"
        finding = f"Broken model: its perplexity on the fixed text is {shown}, and the budget is {budget:g}."
        model_problems = [Problem(finding, () if model_problems else (_PERPLEXITY_ADVICE,)), *model_problems]
    # A tokenizer that loses text would cause the model's problems too, so it is reported alone.
    assessment.problems = assessment.problems or model_problems
    return assessment


async def score_dialogues(client: PredictorClient, timeout: float, own_template: bool = False) -> ScoreBody:
    request = {"conversations": [each.model_dump() for each in DIALOGUES], "chat_template": own_template}
    return await client.score(request, timeout)


async def _measure(client: PredictorClient, timeout: float, plain: ScoreBody, before: float | None) -> QualityScores:
    dialogues = await score_dialogues(client, timeout)
    if not dialogues.whole:
        return QualityScores(fits=False, plain=plain.bits_per_byte)
    quality = QualityScores(bits_per_byte=dialogues.bits_per_byte, plain=plain.bits_per_byte, before=before)
    if dialogues.unused_chat_template:
        with suppress(RequestError):  # preflight has not tested this template, and the submission does not use it
            quality.own_template = (await score_dialogues(client, timeout, own_template=True)).bits_per_byte_if_whole
    return quality


async def _round_trip_problems(client: PredictorClient, timeout: float) -> list[Problem]:
    score = await client.score({"text": ROUND_TRIP_TEXT, "as_saved": True}, timeout)
    sent = ROUND_TRIP_TEXT[-score.characters :]
    for reader, decoded, consequence in (
        ("it", score.decoded, "Replies would be garbled in the same way."),
        ("tokenizer.json", score.decoded_as_saved, _REPAIR_NOTE),
    ):
        if decoded is not None and sent.split() != decoded.split():
            change = f"`{one_line(sent)}` into `{one_line(decoded)}`"
            finding = f"Broken tokenizer: {reader} turns {change} (gate.round_trip)."
            return [Problem(finding, (consequence, "Copy the tokenizer's files from the base model."))]
    return []


def _model_problems(gate: Gate, quality: QualityScores) -> list[Problem]:
    bits, before = quality.bits_per_byte if quality.fits else quality.plain, quality.before
    budget, allowed = gate.quality_budget("max_bits_per_byte"), gate.quality_budget("max_quality_loss")
    budget = budget if quality.fits or budget is None else budget * _PLAIN_TEXT_BUDGET_FACTOR
    if budget is not None and (bits is None or bits > budget):
        finding = (
            f"Broken model: it needs {_format_bits(bits)} for each byte of the fixed "
            f"{'dialogues' if quality.fits else 'text'}, and the budget is {budget:g} (gate.max_bits_per_byte)."
        )
        return [Problem(finding, (_template_advice(quality, budget) or _WEIGHTS_ADVICE,))]
    if allowed is not None and before and bits and bits > (limit := before * (1 + allowed)):
        finding = (
            f"Worse than the version that it replaces: it needs {_format_bits(bits)} for each byte of the fixed "
            f"dialogues, against {before:.3f}. That is {bits / before - 1:.0%} more, and the budget is "
            f"{100 * allowed:g}% (gate.max_quality_loss)."
        )
        cause = _template_advice(quality, limit) or "Check what changed: the weights, the profile or the templates."
        return [Problem(finding, (cause, "To accept the loss, deploy under a new id, as `slipway submit` does."))]
    return []


def _template_advice(quality: QualityScores, limit: float) -> str | None:
    """Advises the model's own chat template, if that scores far better and would be within `limit`."""
    if quality.own_template and quality.own_template <= limit and _own_template_is_far_better(quality):
        return f"With the model's own template it needs {quality.own_template:.3f}, so {_OWN_TEMPLATE_ADVICE}."
    return None


def _own_template_is_far_better(quality: QualityScores) -> bool:
    return bool(quality.own_template and (quality.bits_per_byte or 0) > _TEMPLATE_WARNING_FACTOR * quality.own_template)


def _notes(quality: QualityScores) -> list[Note]:
    if not _own_template_is_far_better(quality):
        return [] if quality.fits else [_SMALL_WINDOW_NOTE]
    text = (
        f"with these templates the model needs {_format_bits(quality.bits_per_byte)} for each byte, and "
        f"with its own {quality.own_template:.3f}. To use its own, {_OWN_TEMPLATE_ADVICE}."
    )
    return [Note(text, "warning")]


def _format_bits(bits: float | None) -> str:
    return "no finite number of bits" if bits is None else f"{bits:.3f} bits"
