"""The fault matrix of leases. A proxy in front of the real MinIO stops a command at a chosen write to the ledger.

The Hub, the engine and the predictor are stand-ins.
"""

import os
import signal
import threading

import pytest

from targets.leases.ledger import LEDGER_KEY
from tests.end_to_end.test_faults import converges, plain_stack, settle, tears_down
from tests.support.minio import wait_until
from tests.support.s3_proxy import running_s3_proxy
from tests.support.slipway import ENGINE, ask, finish

pytestmark = pytest.mark.faults


@pytest.fixture
def proxy(slipway, minio):
    with running_s3_proxy(minio) as proxy:
        slipway.platform(s3={"endpoint": proxy.access.endpoint})
        slipway.environment.update(AWS_ACCESS_KEY_ID=minio.access_key, AWS_SECRET_ACCESS_KEY=minio.secret_key)
        slipway.stand_in_predictor()
        yield proxy


def at_write(proxy, number, action):
    """Calls `action` just before the ledger's write with this number, counted from 1, reaches the store."""
    proxy.fail(lambda: None, method="PUT", path=LEDGER_KEY, times=number - 1)
    return proxy.fail(action, method="PUT", path=LEDGER_KEY)


def kill_at_write(slipway, proxy, number, command):
    def kill():
        providers = slipway.processes("pulumi.dynamic")
        os.killpg(running.pid, signal.SIGKILL)
        for provider in filter(lambda each: each.is_running(), providers):
            provider.kill()

    fault = at_write(proxy, number, kill)
    running = slipway.start_pulumi(command, "--yes", "--skip-preview")
    settle(slipway, running)
    proxy.heal()
    assert fault.times == 0 and running.returncode == -signal.SIGKILL


# Alone, `up` takes two leases, locks, records its build and unlocks; `destroy` leaves and removes two things.
STEPS = [*(("up", step, False) for step in range(1, 6)), *(("destroy", step, False) for step in range(1, 5))]
STEPS += [(command, step, True) for command in ("up", "destroy") for step in (1, 2)]


@pytest.mark.parametrize(("command", "step", "has_neighbour"), STEPS)
def test_a_command_is_killed_at_each_step(slipway, proxy, minio, command, step, has_neighbour):
    neighbour = has_neighbour and slipway.json("up", slipway.submission("acme/tiny", "n_v1"))
    engine = slipway.processes(ENGINE)
    plain_stack(slipway, file := slipway.submission("acme/tiny"))
    if command == "destroy":
        slipway.run("up", file)
    kill_at_write(slipway, proxy, step, command)
    if neighbour:
        slipway.run("destroy", "m_v1")
        assert slipway.processes(ENGINE) == engine and ask(neighbour["url"]).ok
        assert slipway.json("preview", "n_v1.yaml")[0]["outcome"] == "no changes"
        assert slipway.json("engines")[0]["submissions"] == ["n_v1"]
    else:  # another stack finds what the killed one left
        other = slipway.json("up", slipway.submission("acme/tiny", "n_v1"))
        slipway.run("destroy", "m_v1")
        assert ask(other["url"]).ok and len(slipway.processes(ENGINE)) == 1
    assert "already built" not in slipway.run("up", "n_v1.yaml").text and slipway.bucket(access=minio).folders(
        "_artifacts/"
    )
    slipway.run("destroy", "n_v1")
    slipway.assert_nothing_left(minio)


@pytest.mark.parametrize(("command", "step"), [("up", 3), ("destroy", 1), ("destroy", 3), ("destroy", 4)])
def test_a_killed_stack_recovers_by_itself(slipway, proxy, minio, command, step):
    plain_stack(slipway, file := slipway.submission("acme/tiny"))
    for recover in (converges, None):
        if command == "destroy":
            slipway.run("up", file)
        kill_at_write(slipway, proxy, step, command)
        if recover:
            recover(slipway, file)
        if command == "up" or not recover:
            tears_down(slipway, minio)
            plain_stack(slipway, file)


@pytest.mark.parametrize("step", range(1, 5))
def test_the_last_release_races_a_new_lease(slipway, proxy, minio, step):
    slipway.run("up", slipway.submission("acme/tiny"))
    held, go_on = threading.Event(), threading.Event()
    at_write(proxy, step, lambda: (held.set(), go_on.wait(300)))
    leaving = slipway.start("destroy", "m_v1")
    assert held.wait(300)
    arriving = slipway.start("up", slipway.submission("acme/tiny", "n_v1"))
    # It has either finished, or reached what is being removed.
    next((line for line in arriving.stderr if "finished removing it" in line or "stress check: done" in line), None)
    go_on.set()
    finish(leaving)
    finish(arriving)
    assert ask(slipway.json("status", "n_v1")["url"]).ok and len(slipway.processes(ENGINE)) == 1
    assert "build model" not in slipway.run("up", "n_v1.yaml").text
    slipway.run("destroy", "n_v1")
    slipway.assert_nothing_left(minio)


def test_the_first_builder_is_killed_while_a_second_waits(slipway, hub, proxy, minio):
    plain_stack(slipway, file := slipway.submission("acme/tiny"))
    slipway.run("check", file)
    stall = hub.fail("stall", ".safetensors")
    first = slipway.start_pulumi("up", "--yes", "--skip-preview")
    wait_until(lambda: stall.times < 1, what="the stall")
    second = slipway.start("up", slipway.submission("acme/tiny", "n_v1"))
    assert any("waiting for another stack that is building" in line for line in second.stderr)
    assert len(slipway.processes("-m quantize")) == 1
    os.killpg(first.pid, signal.SIGKILL)
    settle(slipway, first)
    finish(second)
    hub.heal()
    slipway.run("destroy", "m_v1")
    assert ask(slipway.json("status", "n_v1")["url"]).ok and slipway.processes("-m quantize") == []
    slipway.run("destroy", "n_v1")
    slipway.assert_nothing_left(minio)
