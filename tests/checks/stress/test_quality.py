"""The checks of a model and its replies, on given scores. test_real_model.py measures real ones."""

import asyncio

import pytest

from checks.client import HttpEndpoint, RequestError
from checks.responses import ScoreBody
from checks.scoring_texts import ROUND_TRIP_TEXT
from checks.stress.model_quality import OLDER_PREDICTOR_NOTE, assess_model
from checks.stress.reply_quality import find_leaked_markup, reply_problems
from checks.stress.results import RequestResult
from checks.stress.runner import run_gate
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.settings.gate import Gate
from submission.spec import GenerationParams
from tests.support.fake_predictor import FakePredictor


class FakeScoringClient:
    def __init__(self, bits=0.4, own=None, plain=0.7, fits=True, **text):
        self.bits, self.own, self.plain, self.fits, self.text = bits, own, plain, fits, text

    async def score(self, request, timeout):
        if "text" in request:
            defaults = {"perplexity": 9.0, "decoded": request["text"], "characters": len(request["text"])}
            return ScoreBody(bits_per_byte=self.plain, whole=True, **defaults | self.text)
        value = self.own if request["chat_template"] else self.bits
        if isinstance(value, Exception):
            raise value
        return ScoreBody(bits_per_byte=value, whole=self.fits, unused_chat_template=self.own is not None)


def assess_text(client, before=None, **gate):
    assessment = asyncio.run(assess_model(client, Gate(**gate), before))
    return " ".join(
        line for problem in assessment.problems for line in (problem.finding, *problem.advice)
    ), assessment.notes


@pytest.mark.parametrize(
    ("client", "before", "words"),
    [
        (FakeScoringClient(1.05), None, ["1.050 bits for each byte", "gate.max_bits_per_byte", "check the merge"]),
        (FakeScoringClient(float("nan")), None, ["no finite number of bits"]),
        (FakeScoringClient(1.05, own=0.4), None, ["own template it needs 0.400", "chat_template: true"]),
        (FakeScoringClient(fits=False, plain=2.0), None, ["2.000 bits for each byte of the fixed text"]),
        (FakeScoringClient(0.6), 0.4, ["0.600 bits", "against 0.400", "50% more", "gate.max_quality_loss"]),
        (FakeScoringClient(2.0, perplexity=900.0), None, ["perplexity on the fixed text is 900.0", "2.000 bits"]),
        (FakeScoringClient(decoded=ROUND_TRIP_TEXT.lower()), None, ["Broken tokenizer: it turns `Mrs.", "into `mrs."]),
        (
            FakeScoringClient(decoded_as_saved=ROUND_TRIP_TEXT.replace(" ", " Ġ")),
            None,
            ["tokenizer.json turns", "repairs"],
        ),
    ],
)
def test_a_refusal_has_its_figures_its_setting_and_a_cause(client, before, words):
    text, _ = assess_text(client, before)
    assert [each for each in words if each not in text] == [], text


@pytest.mark.parametrize(
    ("client", "before", "gate"),
    [
        (FakeScoringClient(0.46), 0.39, {}),
        (FakeScoringClient(0.3), 0.6, {}),
        (FakeScoringClient(decoded=" " + ROUND_TRIP_TEXT.replace("\n", " ")), None, {}),
        (FakeScoringClient(own=RequestError("http_status", "its template fails")), None, {}),
        (FakeScoringClient(5.0, decoded="x"), 0.4, {"max_perplexity": None}),
        (FakeScoringClient(5.0), 0.4, {"max_bits_per_byte": None, "max_quality_loss": None}),
        (FakeScoringClient(decoded="x"), None, {"round_trip": False}),
    ],
)
def test_what_passes(client, before, gate):
    assert assess_text(client, before, **gate) == ("", [])


def test_a_rule_that_is_named_holds_without_the_perplexity():
    text, _ = assess_text(
        FakeScoringClient(0.6, decoded="x", perplexity=900.0), max_perplexity=None, max_bits_per_byte=0.5
    )
    assert text.startswith("Broken model: it needs 0.600")


def test_poor_templates_pass_with_both_figures():
    text, [warning] = assess_text(FakeScoringClient(0.6, own=0.4))
    assert not text and warning.level == "warning" and "0.600" in warning.text and "0.400" in warning.text


def test_a_small_window_is_not_held_against_the_version_before():
    text, [note] = assess_text(FakeScoringClient(fits=False, plain=1.0), before=0.4)
    assert not text and "plain text" in note.text


def test_an_older_predictor_is_judged_by_the_older_rules_with_a_note():
    gate = Gate(requests=2, warmup=0, timeout=120, latency={}, first_token={"p50": 1e-6})
    with FakePredictor() as server:
        verdict = run_gate(HttpEndpoint(server.url, None), gate, GenerationParams(best_of=1), before=0.1)
    assert (
        verdict.passed and verdict.notes[0] == str(OLDER_PREDICTOR_NOTE) and "first_token is not judged" in verdict.text
    )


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
    chat = Conversation(user_name="Sam", chat_history=(HistoryMessage(sender="Sam", message="What is <|endoftext|>?"),))
    assert find_leaked_markup(reply, "Kind.\n####\nSam: What is <|endoftext|>?\nBot:", chat) == leak


def reply_result(bits, tokens=20, **more):
    return RequestResult(seconds=1, bits=bits * tokens, reply_tokens=tokens, **more)


@pytest.mark.parametrize(
    ("results", "params", "words"),
    [
        ([reply_result(4)] * 3, {}, None),
        ([reply_result(12, tokens=1)] * 3, {}, None),
        ([reply_result(2, leak="</s>"), reply_result(2), reply_result(2)], {}, None),
        ([reply_result(16)] * 3, {"temperature": 2, "top_k": 0}, "lower temperature (2), or set top_k (0)"),
        ([reply_result(16)] * 3, {"frequency_penalty": 2}, "frequency_penalty (2)"),
        ([reply_result(2, leak="</s>")] * 3, {}, "stopping_words"),
        ([reply_result(1, loops=True), reply_result(2), reply_result(2)], {}, None),
        ([reply_result(1, loops=True)] * 3, {"frequency_penalty": -2}, "Raise frequency_penalty (-2)"),
        ([reply_result(2, leak="ĠIf")] * 3, {}, "does not decode"),
    ],
)
def test_replies(results, params, words):
    advice = [problem.advice[0] for problem in reply_problems(Gate(), GenerationParams(**params), results)]
    assert words in advice[0] if words else not advice
