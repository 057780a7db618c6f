"""Real stacks of the 135M under the default gate: what an update may lose, and what a comparison shows."""

import shutil

import pytest

from benchmarks.gate import download_checkpoint
from benchmarks.gate_cases import DAMAGED, EXAMPLE, SMALL
from tests.support.slipway import Slipway, ask

pytestmark = pytest.mark.slow
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PARAMS = EXAMPLE["generation_params"] | {"best_of": 1, "max_input_tokens": 160, "max_output_tokens": 24}


@pytest.fixture
def slipway(tmp_path):
    with Slipway(tmp_path) as slipway:
        slipway.platform(gate={})
        yield slipway


def submission(slipway, name, source=SMALL, params=(), **fields):
    return slipway.submission(source, name, PARAMS | dict(params), formatter=EXAMPLE["formatter"], **fields)


def test_an_update_that_is_much_worse_fails_with_both_figures(slipway, tmp_path):
    source = shutil.copytree(download_checkpoint(SMALL), tmp_path / "source")
    first = slipway.json("up", submission(slipway, "m_v1", source))
    before = first["stress"]["bits_per_byte"]
    next(case for case in DAMAGED if case.name == "every weight times 0.8").damage(source)
    for _ in range(2):  # the failed version does not become the measure
        failed = slipway.run("up", tmp_path / "m_v1.yaml", "--update-source", "--markdown", code=1)
        assert f"against {before:.3f}" in failed.stdout and "gate.max_quality_loss" in failed.stdout, failed.text
    assert ask(first["url"]).headers["X-Slipway-Revision"] == first["revision"]
    assert f"{first['stress']['percentiles']['p90']:.2f} s  {before:.3f}" in slipway.run("ls").stdout

    second = slipway.json("up", submission(slipway, "m_v1", profile="w4a16", developer_uid="local"))
    assert f"against {before:.3f} in the version before" in second["stress"]["text"]
    assert slipway.json("up", tmp_path / "m_v1.yaml")["stress"] == second["stress"]
    page = (tmp_path / slipway.json("report", "m_v1")["file"]).read_text()
    assert "w8a16" in page and "Worst error" in page and "% in model.layers." in page


def test_a_comparison_shows_what_bits_cost_and_what_best_of_gains(slipway):
    files = [submission(slipway, f"{profile}_v1", profile=profile) for profile in ("none", "w8a16", "w4a16")]
    slipway.run("up", *files, submission(slipway, "best_v1", params={"best_of": 8}, reward_repo=JUDGE))
    stacks = slipway.json("ls")
    found = slipway.json("compare", "none_v1", "w8a16_v1", "w4a16_v1", "best_v1", "--judge", JUDGE, "--seed", "1")
    _, eight, four, _ = found["submissions"]
    assert 0.001 < eight["kl_divergence"] < 0.005 and 0.2 < four["kl_divergence"] < 0.36
    winners = {(pair["against"], pair["challenger"]): pair["winner"] for pair in found["pairs"]}
    assert (winners["none_v1", "w8a16_v1"], winners["w8a16_v1", "best_v1"]) == (None, "best_v1")
    assert slipway.json("ls") == stacks
