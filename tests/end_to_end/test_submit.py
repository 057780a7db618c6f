"""Slipway as a platform's backend calls it, with the stand-in predictor."""

import json
import os

import pytest

from fleet.core import Fleet
from fleet.submit import submit
from fleet.teardown import destroy
from submission.errors import CapacityError, IdempotencyError, RefusedError
from submission.spec import Spec
from tests.support.slipway import QUICK, ask, finish

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick(slipway):
    slipway.stand_in_predictor()


def failure(document):
    return document["code"], document["retryable"]


def test_a_retry_with_the_same_key_returns_the_first_submission(slipway):
    file = slipway.submission("acme/tiny", name=None)
    command = ("submit", file, "--idempotency-key", "request/1 ü")
    running = [slipway.start(*command, "--json") for _ in range(2)]
    first, second = (json.loads(finish(process).stdout) for process in running)
    assert first == second == slipway.json(*command)
    assert [row["submission_id"] for row in slipway.json("ls")] == ["acme-tiny_v1"]

    slipway.submission("acme/tiny", name=None, generation_params={"top_k": 3})
    assert failure(slipway.json(*command, code=2)) == ("idempotency_conflict", False)
    slipway.submission("acme/tiny", name=None)
    slipway.run("destroy", "ACME-TINY-V1")
    assert "has since been torn down" in slipway.json(*command, code=2)["error"]
    slipway.assert_nothing_left()


def test_python_submits_a_spec_and_a_full_platform_is_worth_a_retry(slipway, monkeypatch):
    slipway.platform(capacity={"endpoints": 1})
    for name in slipway.environment.keys() - {"PATH"}:
        monkeypatch.setenv(name, slipway.environment[name])
    monkeypatch.setenv("PATH", os.environ["PATH"])
    fleet, spec = Fleet(slipway.platform_file), Spec(model_repo="acme/tiny", generation_params=QUICK)
    first = submit(fleet, spec, idempotency_key="a")
    assert first.outputs["submission_id"] == "acme-tiny_v1" and ask(first.outputs["url"]).ok

    with pytest.raises(CapacityError) as full:
        submit(fleet, spec, idempotency_key="b")
    assert (full.value.submission_id, full.value.retryable) == ("acme-tiny_v2", True)
    assert failure(slipway.json("status", "acme-tiny_v2")) == ("capacity", True)
    with pytest.raises(IdempotencyError):
        submit(fleet, spec.model_copy(update={"developer_uid": "bo"}), idempotency_key="b")
    with pytest.raises(RefusedError, match="at most 64"):
        submit(fleet, Spec(model_repo="acme/tiny", generation_params={"best_of": 65}))

    destroy(fleet, "acme-tiny_v1")
    assert submit(fleet, spec, idempotency_key="b").outputs["submission_id"] == "acme-tiny_v2"
    destroy(fleet, "acme-tiny_v2")
    slipway.assert_nothing_left()


def test_a_refused_submission_keeps_its_developer_and_its_code(slipway):
    refused = slipway.json("submit", slipway.submission("acme/absent", name=None, developer_uid="Dev-7"), code=2)
    assert (refused["submission_id"], *failure(refused)) == ("acme-absent_v1", "repo_not_found", False)
    (row,) = slipway.json("ls", "ABSENT-V1", "--developer", "dev-7")
    assert (row["status"], row["developer_uid"], row["code"]) == ("failed", "Dev-7", "repo_not_found")
    assert slipway.json("status", "Acme-Absent-V1")["developer_uid"] == "Dev-7"
    assert failure(slipway.json("status", "nobody_v1", code=2)) == ("not_found", False)
    assert failure(slipway.json("submit", "--no-such-flag", code=2)) == ("invalid_input", False)

    slipway.stand_in_predictor("status:500")
    assert failure(slipway.json("up", slipway.submission("acme/tiny"), code=1)) == ("check_failed", False)


def test_after_a_reboot_a_stack_is_listed_as_stopped_and_is_not_taken_for_a_failed_one(slipway):
    slipway.run("up", slipway.submission("acme/tiny"), slipway.channel(m_v1=100))
    assert {row["status"] for row in slipway.json("ls")} == {"deployed"}
    slipway.reboot()
    assert {row["status"] for row in slipway.json("ls")} == {"stopped"}
    assert "`slipway redeploy m_v1` starts them" in slipway.run("status", "m_v1").stdout
    assert slipway.json("destroy", "--failed", "--yes") == []
    assert ask(slipway.json("redeploy", "m_v1")["url"]).ok
    slipway.run("up", "prod")
    assert {row["status"] for row in slipway.json("ls")} == {"deployed"}
