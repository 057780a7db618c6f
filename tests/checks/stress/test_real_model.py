"""The gate's defaults, against the real predictor and the real 135M. `python -m benchmarks.gate` tries many more."""

from dataclasses import replace

import pytest

from benchmarks.gate import run_gate_on_case
from benchmarks.gate_cases import DAMAGED, HEALTHY

pytestmark = pytest.mark.heavy

CASES = {case.name: case for case in DAMAGED + HEALTHY}
QUICK = {"max_input_tokens": 160, "max_output_tokens": 24, "seed": 1}


def run_case(name, folder):
    case = CASES[name]
    [verdict] = run_gate_on_case(replace(case, sampling=case.sampling | QUICK), folder, 1)
    return verdict


def test_the_coarsest_profile_passes_with_room_to_spare(tmp_path):
    verdict = run_case("135M w4a16", tmp_path)
    [attempt] = verdict.attempts
    assert verdict.passed and not verdict.notes, verdict.text
    assert attempt.perplexity < verdict.max_perplexity / 5
    assert attempt.quality.bits_per_byte < verdict.rules["max_bits_per_byte"] / 1.5
    assert verdict.summary()["reply_bits"] < verdict.rules["max_reply_bits"] / 1.5
    assert [result.prompt_tokens > 140 for result in attempt.results[:2]] == [False, True]
    assert min(verdict.time_split["prefill"], verdict.time_split["decode"]) > 0


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("layers 12 to 20 zeroed", "max_bits_per_byte", "check the merge"),
        ("`decoder: null`", "round_trip", "Ġ"),
        ("temperature 2, top_k 0, best_of 1", "max_reply_bits", "lower temperature (2)"),
        pytest.param("layers 12 to 22 in reverse order", "max_bits_per_byte", "the merge", marks=pytest.mark.slow),
        pytest.param("untrained, with 80 characters as tokens", "max_bits_per_byte", "weights", marks=pytest.mark.slow),
        pytest.param("`decoder: null`, in a plain tokenizer", "round_trip", "garbled", marks=pytest.mark.slow),
    ],
)
def test_damage_that_the_perplexity_misses_is_refused_with_its_cause(tmp_path, name, setting, cause):
    verdict = run_case(name, tmp_path)
    assert not verdict.passed
    assert verdict.attempts[-1].perplexity < 100
    assert f"(gate.{setting})" in verdict.text and cause in verdict.text, verdict.text
