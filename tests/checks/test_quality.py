"""The rules about a model and its replies, on given figures. test_stress_real_model.py measures real ones."""

import asyncio

import pytest

from checks.client import RequestError, Score
from checks.dialogues import ROUND_TRIP
from checks.quality import OLDER_PREDICTOR, assess
from checks.replies import leak_in, reply_problems
from checks.results import Result
from checks.stress import Endpoint, run_gate
from submission.prompts.prompt import Conversation, Message
from submission.settings.gate import Gate
from submission.spec import GenerationParams
from tests.support.fake_predictor import FakePredictor


class Scorer:
    """A stand-in for the client."""

    def __init__(self, bits=0.4, own=None, plain=0.7, fits=True, **text):
        self.bits, self.own, self.plain, self.fits, self.text = bits, own, plain, fits, text

    async def score(self, request, timeout):
        if "text" in request:
            usual = {"perplexity": 9.0, "decoded": request["text"], "characters": len(request["text"])}
            return Score(bits_per_byte=self.plain, whole=True, **usual | self.text)
        figure = self.own if request["chat_template"] else self.bits
        if isinstance(figure, Exception):
            raise figure
        return Score(bits_per_byte=figure, whole=self.fits, unused_chat_template=self.own is not None)


def judged(scorer, before=None, **gate):
    found = asyncio.run(assess(scorer, Gate(**gate), before))
    return " ".join(line for problem in found.problems for line in (problem.finding, *problem.advice)), found.notes


@pytest.mark.parametrize(
    ("scorer", "before", "words"),
    [
        (Scorer(1.05), None, ["1.050 bits for each byte", "gate.max_bits_per_byte", "check the merge"]),
        (Scorer(float("nan")), None, ["no finite number of bits"]),
        (Scorer(1.05, own=0.4), None, ["own template it needs 0.400", "chat_template: true"]),
        (Scorer(fits=False, plain=2.0), None, ["2.000 bits for each byte of the fixed text"]),
        (Scorer(0.6), 0.4, ["0.600 bits", "against 0.400", "50% more", "gate.max_quality_loss"]),
        (Scorer(2.0, perplexity=900.0), None, ["perplexity on the fixed text is 900.0", "2.000 bits"]),
        (Scorer(decoded=ROUND_TRIP.lower()), None, ["Broken tokenizer: it turns `Mrs.", "into `mrs."]),
        (Scorer(decoded_as_saved=ROUND_TRIP.replace(" ", " Ġ")), None, ["tokenizer.json turns", "repairs"]),
    ],
)
def test_a_refusal_has_its_figures_its_setting_and_a_cause(scorer, before, words):
    text, _ = judged(scorer, before)
    assert [each for each in words if each not in text] == [], text


@pytest.mark.parametrize(
    ("scorer", "before", "gate"),
    [
        (Scorer(0.46), 0.39, {}),
        (Scorer(0.3), 0.6, {}),
        (Scorer(decoded=" " + ROUND_TRIP.replace("\n", " ")), None, {}),
        (Scorer(own=RequestError("http_status", "its template fails")), None, {}),
        (Scorer(5.0, decoded="x"), 0.4, {"max_perplexity": None}),
        (Scorer(5.0), 0.4, {"max_bits_per_byte": None, "max_quality_loss": None}),
        (Scorer(decoded="x"), None, {"round_trip": False}),
    ],
)
def test_what_passes(scorer, before, gate):
    assert judged(scorer, before, **gate) == ("", [])


def test_a_rule_that_is_named_holds_without_the_perplexity():
    text, _ = judged(Scorer(0.6, decoded="x", perplexity=900.0), max_perplexity=None, max_bits_per_byte=0.5)
    assert text.startswith("Broken model: it needs 0.600")


def test_poor_templates_pass_with_both_figures():
    text, [warning] = judged(Scorer(0.6, own=0.4))
    assert not text and warning.startswith("Warning:") and "0.600" in warning and "0.400" in warning


def test_a_small_window_is_not_held_against_the_version_before():
    text, [note] = judged(Scorer(fits=False, plain=1.0), before=0.4)
    assert not text and "plain text" in note


def test_an_older_predictor_is_judged_by_the_older_rules_with_a_note():
    gate = Gate(requests=2, warmup=0, timeout=120, latency={}, first_token={"p50": 1e-6})
    with FakePredictor() as server:
        verdict = run_gate(Endpoint(server.url, None), gate, GenerationParams(best_of=1), before=0.1)
    assert verdict.passed and verdict.notes[0] == OLDER_PREDICTOR and "first_token is not judged" in verdict.text


@pytest.mark.parametrize(
    ("reply", "leak"),
    [
        (" Fine.<|eot_id|>", "<|eot_id|>"),
        (" Fine. [/INST]", "[/INST]"),
        ("ĠIf Ġyou 're", "ĠIf"),
        (" Fine.\nSam: And you?", "Sam:"),
        (" Fine.\n####\nmore", "####"),
        (" Sam: what a name.\nAnd a second line.", ""),
        (" If a < b and c > d, use <b>bold</b>.", ""),
        (" You typed <|endoftext|>, Sam.", ""),
    ],
)
def test_markup_is_what_only_a_template_or_a_tokenizer_would_write(reply, leak):
    chat = Conversation(user_name="Sam", chat_history=(Message(sender="Sam", message="What is <|endoftext|>?"),))
    assert leak_in(reply, "Kind.\n####\nSam: What is <|endoftext|>?\nBot:", chat) == leak


def replied(bits, tokens=20, **more):
    return Result(seconds=1, bits=bits * tokens, reply_tokens=tokens, **more)


@pytest.mark.parametrize(
    ("results", "params", "words"),
    [
        ([replied(4)] * 3, {}, None),
        ([replied(12, tokens=1)] * 3, {}, None),
        ([replied(2, leak="</s>"), replied(2), replied(2)], {}, None),
        ([replied(16)] * 3, {"temperature": 2, "top_k": 0}, "lower temperature (2), or set top_k (0)"),
        ([replied(16)] * 3, {"frequency_penalty": 2}, "frequency_penalty (2)"),
        ([replied(2, leak="</s>")] * 3, {}, "stopping_words"),
        ([replied(1, loops=True), replied(2), replied(2)], {}, None),
        ([replied(1, loops=True)] * 3, {"frequency_penalty": -2}, "Raise frequency_penalty (-2)"),
        ([replied(2, leak="ĠIf")] * 3, {}, "does not decode"),
    ],
)
def test_replies(results, params, words):
    advice = [problem.advice[0] for problem in reply_problems(Gate(), GenerationParams(**params), results)]
    assert words in advice[0] if words else not advice
