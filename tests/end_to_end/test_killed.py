"""What comes back after it was killed, and what must not stay."""

import os
import signal

import pytest
import requests

from targets.engine_watchdog import orphaned_plugins
from tests.end_to_end.test_updates import stages
from tests.support.minio import wait_until
from tests.support.slipway import PREDICTOR, ask, finish


@pytest.fixture
def file(slipway, tmp_path):
    slipway.stand_in_predictor()
    (tmp_path / "tmp").mkdir()
    slipway.environment["TMPDIR"] = str(tmp_path / "tmp")
    return slipway.submission("acme/tiny")


def answers(url):
    try:
        return ask(url).ok
    except requests.RequestException:
        return False


@pytest.mark.slow
def test_local_processes_come_back_and_status_says_whether_the_url_answers(slipway, file):
    url = slipway.json("up", file)["url"]
    for word in (PREDICTOR, "targets.local.proxy", "minio server"):
        (victim,) = slipway.processes(word)
        victim.kill()
        wait_until(lambda: [each for each in slipway.processes(word) if each != victim], what=word)  # noqa: B023
        wait_until(lambda: answers(url))
    assert [row["answers"] for row in slipway.json("ls", "--check")] == [True]

    (restarted,) = slipway.processes(PREDICTOR)
    slipway.run("up", file)
    assert (stages(slipway)[4:], slipway.processes(PREDICTOR)) == (["stress check"], [restarted])

    slipway.stand_in_predictor("it cannot start with this")
    restarted.kill()
    log = next(slipway.home.stacks.glob("*/endpoints/*/predictor.log"))
    wait_until(lambda: "again in 4 s" in log.read_text(), what="the back-off")
    status = slipway.json("status", "m_v1")
    assert (status["status"], status["answers"]) == ("deployed", False)
    assert slipway.run("ls", "--check").stdout.splitlines()[1].split()[:3] == ["m_v1", "deployed", "no"]
    slipway.stand_in_predictor()
    wait_until(lambda: answers(url))
    slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left()


@pytest.mark.parametrize(
    "victim", [pytest.param("the engine", marks=pytest.mark.faults), "the command too", "every watcher too"]
)
@pytest.mark.slow
def test_a_killed_update_leaves_no_process_and_no_folder(slipway, file, tmp_path, victim):
    url = slipway.json("up", file)["url"]
    serving = set(slipway.processes())
    slipway.stand_in_predictor(hold="ready")
    running = slipway.start("up", slipway.submission("acme/tiny", generation_params={"top_k": 3}))
    wait_until(slipway.predictor_is_held)
    if victim == "every watcher too":
        # Stopped first, so that the engine cannot tidy up after them.
        os.killpg(running.pid, signal.SIGSTOP)
        for watcher in slipway.processes("pulumi.dynamic") + slipway.processes("pulumi-language-python-exec"):
            watcher.kill()
    if victim == "the engine":
        next(each for each in slipway.processes() if each.name() == "pulumi").kill()
    else:
        os.killpg(running.pid, signal.SIGKILL)
    finish(running, None)
    if victim == "every watcher too":
        (left,) = slipway.json("gc", "--remove")
        assert left["submission_id"] is None and "a Pulumi plugin" in left["items"][0]
        assert orphaned_plugins(slipway.home) == []
    else:
        wait_until(lambda: set(slipway.processes()) == serving, 30, "the update's processes to end")
    assert list((tmp_path / "tmp").iterdir()) == []
    assert ask(url).ok
    slipway.stand_in_predictor()
    slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left()
