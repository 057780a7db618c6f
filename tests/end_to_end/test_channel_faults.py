"""The fault matrix of channels and expiry. The Hub and the predictor are stand-ins, as in `test_faults.py`."""

import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest

from submission.reading import read_channel
from tests.end_to_end.test_faults import one, settle
from tests.support.gates import TINY_GATE
from tests.support.minio import wait_until
from tests.support.slipway import ENGINE, PREDICTOR, ask, finish
from tests.support.traffic import traffic

pytestmark = pytest.mark.faults
WHO = "X-Slipway-Submission"
UNWATCHED = ("--min-requests", "0")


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


def promoting(slipway):
    running = slipway.start("promote", "prod", "a_v2", "--steps", "50,100", "--hold", "1h")
    next(line for line in running.stderr if "watching real requests" in line)
    return running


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
    slipway.run("destroy", "a_v2", "--force")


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
    slipway.platform(gate=TINY_GATE | {"timeout": 2})
    (held := newcomer(slipway)).suspend()
    text = slipway.run("up", slipway.channel(a_v2=100), code=1).text
    held.resume()
    assert "a_v2 does not answer through the channel prod" in text
    assert answering(slipway.json("up", "prod.yaml")["url"]) == {"a_v2"}


@pytest.mark.parametrize("remedy", ["up", "rollback", "pulumi"])
def test_a_killed_promotion_leaves_the_file_true_and_either_command_restores_it(slipway, url, remedy):
    running = promoting(slipway)
    os.killpg(running.pid, signal.SIGKILL)
    settle(slipway, running)
    assert answering(url) == {"a_v1", "a_v2"} and read_channel(slipway.folder / "prod.yaml").traffic == {"a_v1": 100}
    assert "is in force" in slipway.run("promote", "prod", "a_v2", code=2).text
    status = slipway.json("status", "prod")
    assert (status["traffic"], status["promotion"]["running"]) == ({"a_v1": 50, "a_v2": 50}, False)
    assert "was killed at 50%" in slipway.run("status", "prod").stdout
    if remedy == "pulumi":
        slipway.pulumi("up", "--yes", "-s", "prod", "--config", f"channel={slipway.folder}/prod.yaml")
    else:
        slipway.run(remedy, "prod")
    assert answering(url) == {"a_v1"} and slipway.json("status", "prod")["promotion"] is None


def test_a_rollback_stops_a_running_promotion_which_refuses_other_changes(slipway, url):
    running = promoting(slipway)
    assert slipway.json("status", "prod")["promotion"]["running"]
    for command in (("up", "prod"), ("promote", "prod", "a_v2")):
        assert "a_v2 is being promoted" in slipway.run(*command, code=2).text
    assert answering(url) == {"a_v1", "a_v2"}
    assert slipway.json("rollback", "prod")["traffic"] == {"a_v1": 100}
    assert "was stopped by a rollback" in finish(running, code=1).text and answering(url) == {"a_v1"}


@pytest.mark.parametrize("fault", ["SIGSTOP", "SIGKILL"])
def test_a_promotion_goes_back_from_a_newcomer_that_fails_and_no_client_sees_it(slipway, url, fault):
    running, victim = promoting(slipway), newcomer(slipway)
    with traffic(lambda: ask(url), clients=4, header=WHO) as answers:
        for process in (victim.parent(), victim):
            process.send_signal(signal.Signals[fault])
        assert "a_v2 missed the gate's budgets at 50%" in finish(running, code=1).text
    assert set(answers) <= {"a_v1", "a_v2"} and slipway.json("status", "prod")["traffic"] == {"a_v1": 100}


def test_a_promotion_without_real_traffic_does_not_go_on(slipway, url):
    text = slipway.run("promote", "prod", "a_v2", "--wait", "2s", code=1).text
    assert "a_v2 has had no real requests at 10%" in text and "--min-requests 0" in text
    assert answering(url) == {"a_v1"} and "has only ever had" in slipway.run("rollback", "prod", code=2).text


def test_up_lowers_the_share_of_a_hung_member(slipway, url):
    slipway.run("up", slipway.channel(a_v1=50, a_v2=50))
    (held := newcomer(slipway)).suspend()
    assert slipway.json("up", slipway.channel(a_v1=90, a_v2=10))["traffic"] == {"a_v1": 90, "a_v2": 10}
    held.kill()


def test_a_rollback_gives_the_share_of_a_member_that_is_gone_to_the_rest(slipway, url):
    slipway.run("up", slipway.submission("acme/tiny", "a_v3"), slipway.channel(a_v1=25, a_v3=75))
    slipway.run("promote", "prod", "a_v2", "--steps", "100", *UNWATCHED)
    assert read_channel(slipway.folder / "prod.yaml").traffic == {"a_v1": 25, "a_v2": 75}
    assert [each["status"] for each in slipway.json("destroy", "--older-than", "0s", "--yes")] == ["kept"]
    slipway.run("destroy", "a_v3", "--force")
    assert "The share of a_v3, which is gone" in slipway.run("rollback", "prod").text
    assert answering(url) == {"a_v1"} and read_channel(slipway.folder / "prod.yaml").traffic == {"a_v1": 100}


def test_prune_spares_a_former_member_and_a_later_run_ends_it(slipway, url):
    def commit():
        for command in (("init", "-q"), ("add", "-A", "*.yaml"), ("commit", "-q", "--allow-empty", "-m", "change")):
            subprocess.run(
                ["git", "-c", "user.name=test", "-c", "user.email=test@test", *command], cwd=slipway.folder, check=True
            )

    def prune():
        commit()
        return {
            each["submission_id"]: each["status"]
            for each in slipway.json("prune", "prod.yaml", "a_v1.yaml", "a_v2.yaml", "--since", "HEAD~")
        }

    commit()
    slipway.run("up", "a_v1.yaml", slipway.channel(a_v2=100))
    (slipway.folder / "a_v1.yaml").unlink()
    assert prune() == {"a_v1": "kept"}
    commit()
    assert slipway.json("prune", "prod.yaml", "--since", "HEAD~")[0]["status"] == "kept"
    slipway.run("destroy", "prod")
    assert slipway.json("prune", "prod.yaml", "--since", "HEAD~") == [{"submission_id": "a_v1", "status": "torndown"}]
    assert slipway.json("prune", "prod.yaml", "--since", "HEAD~") == []


def test_a_hung_predictor_engine_and_router_are_restarted(slipway, tiny):
    url = slipway.json("up", slipway.submission(tiny, "a_v1"), slipway.channel(a_v1=100))[-1]["url"]
    hung = [one(slipway, word) for word in (PREDICTOR, ENGINE, "-m router")]
    for process in hung:
        process.suspend()
    wait_until(lambda: not any(process.is_running() for process in hung))
    wait_until(lambda: ask(url).ok)
    assert slipway.run("logs", "a_v1").stdout.count("has not answered for 30 s") == 2
    slipway.run("destroy", "prod", "a_v1")


def test_a_member_whose_engine_is_frozen_loses_no_request(slipway, tiny):
    slipway.run("up", slipway.submission(tiny, "a_v1"))
    engine = one(slipway, ENGINE)
    files = slipway.submission(tiny, "a_v2", profile="none"), slipway.channel(a_v1=50, a_v2=50)
    url = slipway.json("up", *files)[-1]["url"]
    with traffic(lambda: ask(url), clients=4, header=WHO) as answers:
        engine.suspend()
        wait_until(lambda: slipway.json("status", "prod")["members"]["a_v1"]["problem"] == "is not ready")
    assert set(answers) <= {"a_v1", "a_v2"} and engine.is_running()
    engine.resume()
    slipway.run("destroy", "prod", "a_v1", "a_v2")


def test_a_rollback_does_not_need_the_member_that_it_leaves(slipway, url):
    slipway.run("promote", "prod", "a_v2", "--steps", "100", *UNWATCHED)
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
