"""A home that the release filled, and whose processes still run, under today's code.

The tests run in order. `m_v1` has the real predictor, a reward model and an API key; `kept_v1` failed and was kept;
`idle_v1` is inactive.
"""

from types import SimpleNamespace

import pytest

from storage.store import open_store
from tests.released import upgrade
from tests.released.upgrade import API_KEY, AUTHORIZED, artifact_objects, report, within
from tests.support.slipway import Slipway, ask
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slipway(tiny_hub, tmp_path_factory):
    with Slipway(tmp_path_factory.mktemp("local"), HF_ENDPOINT=tiny_hub.url) as slipway:
        yield slipway


@pytest.fixture(scope="module", autouse=True)
def released(release, slipway):
    """What the release made. Later commands are not given the API key: the stack must remember it."""
    with upgrade.before_the_upgrade(release, slipway):
        slipway.environment["SLIPWAY_API_KEY"] = API_KEY
        outputs = slipway.json("up", submission(slipway))
        del slipway.environment["SLIPWAY_API_KEY"]
        (predictor,), (proxy,) = running(slipway, "serving"), running(slipway, "targets.local.proxy")
        assert {predictor.cmdline()[0], proxy.cmdline()[0]} == {str(release.python)}

        slipway.stand_in_predictor()
        idle = slipway.json("up", slipway.submission("acme/tiny", "idle_v1"))
        slipway.run("deactivate", "idle_v1")
        slipway.stand_in_predictor("status:500")
        slipway.run("up", slipway.submission("acme/tiny", "kept_v1"), "--keep-failed", code=1)
        del slipway.environment["PYTHONPATH"]
        rows = {row["submission_id"]: row for row in slipway.json("ls")}
    return SimpleNamespace(
        outputs=outputs,
        idle=idle,
        rows=rows,
        predictor=predictor,
        proxy=proxy,
        predictors=running(slipway, "serving"),
        stages={name: stages(slipway, name) for name in rows},
        objects=artifact_objects(outputs, slipway.s3()),
    )


def submission(slipway, **params):
    return slipway.submission("acme/tiny", reward_repo="acme/reward", developer_uid="dev-1", generation_params=params)


def running(slipway, module):
    return {process for process in slipway.processes() if process.cmdline()[1:3] == ["-m", module]}


def stages(slipway, name="m_v1"):
    return upgrade.stages(open_store(str(slipway.home.journal)), name)


def assert_untouched(slipway, released, outputs):
    assert within(outputs, released.outputs) == released.outputs
    assert running(slipway, "serving") == released.predictors
    assert released.proxy in slipway.processes()
    assert stages(slipway) == released.stages["m_v1"]
    assert artifact_objects(outputs, slipway.s3()) == released.objects
    assert ask(outputs["url"], headers=AUTHORIZED).headers["X-Slipway-Revision"] == outputs["revision"]


def test_they_are_listed_as_the_release_listed_them(slipway, released):
    rows = {row["submission_id"]: row for row in slipway.json("ls")}
    assert {name: row["status"] for name, row in rows.items()} == {
        "m_v1": "deployed",
        "idle_v1": "inactive",
        "kept_v1": "failed",
    }
    for name, expected in released.rows.items():
        upgrade.assert_listed_alike(rows[name], expected)
        upgrade.assert_listed_alike(
            slipway.json("status", name), expected | (released.outputs if name == "m_v1" else {})
        )


def test_their_logs_and_reports_are_whole(slipway, released):
    logs = slipway.run("logs", "m_v1").stdout
    assert "[build]" in logs and f"[predictor {released.outputs['revision']}]" in logs
    assert "fake predictor: status:500" in slipway.run("logs", "kept_v1").stdout
    page = report(slipway, "m_v1")
    assert all(words in page for words in ("deployed", "acme/reward", "dev-1", "build model", "p90"))
    assert "the engine is not well" in report(slipway, "kept_v1")


def test_previews_find_nothing_to_change(slipway):
    upgrade.assert_previews_are_empty(slipway, "m_v1", submission(slipway))


@pytest.mark.parametrize("_which", ["first", "second"])
def test_up_changes_nothing(slipway, released, _which):
    assert_untouched(slipway, released, slipway.json("up", submission(slipway)))


def test_a_change_of_limits_restarts_nothing(slipway, released):
    slipway.platform(limits={"best_of": 32})
    assert_untouched(slipway, released, slipway.json("up", submission(slipway)))


def test_the_released_predictor_passes_todays_check(slipway):
    assert slipway.json("stress", "m_v1")["passed"]


def test_an_update_moves_it_to_an_engine_with_no_rebuild_and_keeps_the_url_and_the_key(slipway, released):
    done = len(stages(slipway))
    with traffic(lambda: ask(released.outputs["url"], headers=AUTHORIZED)) as answers:
        after = slipway.json("up", submission(slipway, temperature=0.5))
    assert set(answers) == {released.outputs["revision"], after["revision"]}
    assert (after["url"], after["model_commit"]) == (released.outputs["url"], released.outputs["model_commit"])
    assert stages(slipway)[done + 2 :] == ["engine", "endpoint", "stress check"]
    assert slipway.run("logs", "m_v1").stdout.count("progress: copied from a sibling") == 2
    upgrade.assert_moved_unchanged(after, released.objects, slipway.s3())
    assert released.predictor not in slipway.processes()

    reply = ask(after["url"], headers=AUTHORIZED)
    assert reply.headers["X-Slipway-Revision"] == after["revision"] != released.outputs["revision"]
    assert reply.json()["predictions"][0]["reward_input"]
    assert ask(after["url"]).status_code == 401


def test_the_inactive_one_is_redeployed_from_its_record(slipway, released):
    slipway.stand_in_predictor()
    after = slipway.json("redeploy", "idle_v1")
    kept = ("url", "revision", "model_uri")
    assert [after[key] for key in kept] == [released.idle[key] for key in kept]
    assert stages(slipway, "idle_v1") == [*released.stages["idle_v1"], "endpoint", "stress check"]
    assert ask(after["url"]).ok


def test_destroy_leaves_only_the_journal(slipway, released):
    slipway.run("destroy", *released.rows)
    slipway.assert_nothing_left()
    assert {row["submission_id"]: row["status"] for row in slipway.json("ls")} == dict.fromkeys(
        released.rows, "torndown"
    )
    assert "fake predictor: status:500" in slipway.run("logs", "kept_v1").stdout
