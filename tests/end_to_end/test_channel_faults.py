"""The fault matrix of channels and expiry. The Hub and the predictor are stand-ins, as in `test_faults.py`."""

import os
import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from submission.reading import read_channel
from tests.end_to_end.test_faults import one, settle
from tests.support.gates import TINY_GATE
from tests.support.minio import wait_until
from tests.support.slipway import PREDICTOR, ask, finish
from tests.support.traffic import traffic

pytestmark = pytest.mark.faults
WHO = "X-Slipway-Submission"


@pytest.fixture
def url(slipway):
    """Of a channel that has a_v1 alone."""
    slipway.stand_in_predictor()
    files = [slipway.submission("acme/tiny", name) for name in ("a_v1", "a_v2")]
    yield slipway.json("up", *files, slipway.channel(a_v1=100))[-1]["url"]
    slipway.stand_in_predictor()
    slipway.run("destroy", "prod", "a_v1", "a_v2")
    slipway.assert_nothing_left()


def newcomer(slipway):
    return next(each for each in slipway.processes(PREDICTOR) if "a_v2" in " ".join(each.cmdline()))


def answering(url):
    return {ask(url).headers[WHO] for _ in range(30)}


def strike(slipway, running, victim, name):
    if victim == "command":
        os.killpg(running.pid, signal.Signals[name])
    else:
        engine = next(each for each in psutil.Process(running.pid).children() if each.name() == "pulumi")
        (engine if victim == "engine" else one(slipway, "pulumi.dynamic")).send_signal(signal.Signals[name])


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize("victim", ["command", "engine", "provider"])
def test_a_signal_while_a_newcomer_is_probed_gives_it_no_traffic(slipway, url, victim, name):
    (held := newcomer(slipway)).suspend()
    with traffic(lambda: ask(url), header=WHO) as answers:
        running = slipway.start("up", slipway.channel(a_v1=50, a_v2=50))
        wait_until(lambda: "a_v2" in next(slipway.home.stacks.glob("prod.*/route.upstream")).read_text())
        assert set(answers) == {"a_v1"}
        strike(slipway, running, victim, name)
        held.resume()
        settle(slipway, running)
        assert slipway.json("up", slipway.channel(a_v1=100))["url"] == url
    assert set(answers) <= {"a_v1", "a_v2"} and answering(url) == {"a_v1"}
    slipway.run("destroy", "a_v2")


def test_a_newcomer_that_does_not_answer_changes_nothing(slipway, url):
    slipway.platform(gate=TINY_GATE | {"timeout": 2})
    newcomer(slipway).suspend()
    with traffic(lambda: ask(url), header=WHO) as answers:
        text = slipway.run("up", slipway.channel(a_v2=100), code=1).text
    newcomer(slipway).resume()
    assert "a_v2 does not answer through the channel prod" in text and set(answers) == {"a_v1"}
    assert ask(url, headers={WHO: "a_v2"}).headers[WHO] == "a_v1"
    assert slipway.json("status", "prod")["traffic"] == {"a_v1": 100}


def test_a_new_channel_whose_only_member_hangs_names_it(slipway, url):
    slipway.run("destroy", "prod")
    (held := newcomer(slipway)).suspend()
    text = slipway.run("up", slipway.channel(a_v2=100), code=1).text
    held.resume()
    assert "a_v2 does not answer through the channel prod" in text
    assert answering(slipway.json("up", "prod.yaml")["url"]) == {"a_v2"}


@pytest.mark.parametrize("remedy", ["up", "rollback"])
def test_a_killed_promotion_leaves_the_file_true_and_either_command_restores_it(slipway, url, remedy):
    running = slipway.start("promote", "prod", "a_v2", "--steps", "50,100", "--hold", "1h")
    next(line for line in running.stderr if "watching real requests" in line)
    os.killpg(running.pid, signal.SIGKILL)
    settle(slipway, running)
    assert answering(url) == {"a_v1", "a_v2"} and read_channel(slipway.folder / "prod.yaml").traffic == {"a_v1": 100}
    assert "is in force" in slipway.run("promote", "prod", "a_v2", code=2).text
    slipway.run(remedy, "prod")
    assert answering(url) == {"a_v1"}


def test_a_rollback_does_not_need_the_member_that_it_leaves(slipway, url):
    slipway.run("promote", "prod", "a_v2", "--steps", "100")
    (held := newcomer(slipway)).suspend()
    try:
        slipway.run("rollback", "prod")
        assert answering(url) == {"a_v1"}
    finally:
        held.resume()


def test_a_channel_whose_port_was_taken_says_so_and_keeps_its_url(slipway, url):
    slipway.reboot()
    slipway.run("up", "a_v1.yaml")
    with socket.create_server(("127.0.0.1", urlsplit(url).port)):
        assert "is taken by another program" in slipway.run("up", "prod", code=1).text
    assert slipway.json("up", "prod")["url"] == url and answering(url) == {"a_v1"}


def test_a_member_whose_state_is_lost_is_not_collected(slipway, url):
    slipway.pulumi("stack", "rm", "a_v1", "--force", "--yes")
    assert "a member of the channel prod" in slipway.json("gc", "--remove")[0]["doubt"]
    for command in (("gc", "--remove", "a_v1"), ("destroy", "a_v1")):
        assert "the channel prod" in slipway.run(*command, code=2).text
    assert answering(url) == {"a_v1"}
    slipway.run("up", slipway.channel(a_v2=100))
    slipway.run("gc", "--remove", "a_v1")


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_expiry_is_finished_by_the_next(slipway, url, name):
    slipway.platform(lifetimes={"deactivate_after": "0s", "destroy_inactive": "0s"})
    slipway.stand_in_predictor(hold="exit")
    running = slipway.start("expire", "--yes")
    wait_until(slipway.predictor_is_held)
    os.killpg(running.pid, signal.Signals[name])
    slipway.stand_in_predictor()
    finish(running, code=None)
    for _ in range(2):
        slipway.run("expire", "--yes")
    assert slipway.json("status", "a_v2")["status"] == "torndown" and answering(url) == {"a_v1"}
    assert slipway.json("up", "a_v2.yaml")["expired"]
