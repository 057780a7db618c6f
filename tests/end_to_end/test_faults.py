"""The fault matrix. After each fault `up` converges, and `destroy` leaves only the journal.

The engine, MinIO, the providers and the quantizer are real; the Hub and the predictor are stand-ins that can hold a
stage open until the signal has been sent. The cases in `SAMPLE` run in `make test`, the rest in `make test-faults`.
A full disk is a real tmpfs, so those cases are skipped where mounting is not permitted.
"""

import json
import os
import signal
import socket
from contextlib import contextmanager, nullcontext, suppress
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.disks import small_disk
from tests.support.minio import wait_until
from tests.support.s3_proxy import running_s3_proxy
from tests.support.slipway import PREDICTOR, PULUMI_FAILED, ask, finish

SIGNALS = ["SIGINT", "SIGTERM", "SIGKILL"]
VICTIMS = {
    "preflight": ["engine", "program"],
    "build": ["engine", "provider", "child"],
    "endpoint": ["engine", "provider", "child"],
    "check": ["engine", "provider", "child"],
    "switch": ["engine", "provider", "child"],
    "stopping": ["engine", "provider", "child"],
    "deleting": ["engine", "provider", "child"],
}
SAMPLE = {("build", "engine", "SIGKILL"), ("deleting", "provider", "SIGKILL")}


def cases(*stages):
    return [
        pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.faults)
        for case in ((stage, victim, name) for stage in stages for victim in VICTIMS[stage] for name in SIGNALS)
    ]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Large enough for a multipart upload to be under way when the Hub stalls."""
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), hidden_size=1024, intermediate_size=8192)


@pytest.fixture
def file(slipway):
    slipway.stand_in_predictor()
    return slipway.submission("acme/tiny")


def one(slipway, word):
    return wait_until(lambda: slipway.processes(word), what=word)[-1]


def strike(slipway, running, victim, name, child=None):
    words = {"provider": "pulumi.dynamic", "program": "pulumi-language-python-exec", "child": child}
    process = psutil.Process(running.pid) if victim == "engine" else one(slipway, words[victim])
    process.send_signal(signal.Signals[name])


def settle(slipway, running):
    """The engine ends by itself. Its output is not read: a process that it leaves behind may hold the pipes."""
    running.wait(timeout=300)
    running.stdout.close()
    running.stderr.close()


def plain_stack(slipway, file):
    slipway.pulumi("stack", "select", "--create", "m_v1")
    config = ["--plaintext", f"submission={file}", "--plaintext", f"platform={slipway.platform_file}"]
    slipway.pulumi("config", "set-all", *config)


def interrupt_first_up(slipway, hub, file, stage, victim, name):
    plain_stack(slipway, file)
    slipway.stand_in_predictor(hold={"endpoint": "ready", "check": "predict"}.get(stage, ""))
    if stage == "preflight":
        slipway.forget_preflight()
        stall = hub.fail("stall", "config.json")
    elif stage == "build":
        stall = hub.fail("stall", ".safetensors", after=3_000_000)
    running = slipway.start_pulumi("up", "--yes", "--skip-preview")
    if stage in ("preflight", "build"):
        wait_until(lambda: stall.times < 1, what="the stall")
    else:
        wait_until(slipway.predictor_is_held, what=stage)
    strike(slipway, running, victim, name, "-m quantize" if stage == "build" else PREDICTOR)
    hub.heal()
    slipway.stand_in_predictor()
    settle(slipway, running)


def converges(slipway, file):
    outputs = slipway.json("up", file)
    assert ask(outputs["url"]).headers["X-Slipway-Revision"] == outputs["revision"]
    assert len(slipway.processes(PREDICTOR)) == 1
    assert slipway.processes("-m quantize") == []
    return outputs


def tears_down(slipway, access=None):
    slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left(access)
    assert slipway.json("status", "m_v1")["status"] == "torndown"


@pytest.mark.parametrize(("stage", "victim", "name"), cases("preflight", "build", "endpoint", "check"))
def test_a_signal_during_a_first_up(slipway, hub, wide, file, stage, victim, name):
    if stage == "build":
        hub.publish("acme/tiny", wide, copy=False)
    interrupt_first_up(slipway, hub, file, stage, victim, name)
    tears_down(slipway)
    interrupt_first_up(slipway, hub, file, stage, victim, name)
    converges(slipway, file)
    tears_down(slipway)


@pytest.mark.parametrize(("stage", "victim", "name"), cases("switch"))
def test_a_signal_while_an_update_retires_the_old_version(slipway, file, stage, victim, name):
    plain_stack(slipway, file)
    url = converges(slipway, file)["url"]
    slipway.stand_in_predictor(hold="exit")
    old = one(slipway, PREDICTOR)
    slipway.submission("acme/tiny", generation_params={"top_k": 3})
    running = slipway.start_pulumi("up", "--yes", "--skip-preview")
    wait_until(slipway.predictor_is_held, what="the old predictor's turn")
    if victim == "child":
        old.send_signal(signal.Signals[name])
    else:
        strike(slipway, running, victim, name)
    assert ask(url).ok
    slipway.stand_in_predictor()
    settle(slipway, running)
    assert converges(slipway, file)["url"] == url
    tears_down(slipway)


@pytest.mark.parametrize(("stage", "victim", "name"), cases("stopping", "deleting"))
def test_a_signal_during_destroy(slipway, file, stage, victim, name):
    plain_stack(slipway, file)
    converges(slipway, file)
    for recover in (converges, None):
        slipway.stand_in_predictor(hold="exit" if stage == "stopping" else "")
        minio = one(slipway, "minio server")
        if stage == "deleting":
            minio.suspend()
        running = slipway.start_pulumi("destroy", "--yes", "--skip-preview")
        if stage == "deleting":
            wait_until(lambda: not list(slipway.home.stacks.glob("*/endpoints/*")))
        else:
            wait_until(slipway.predictor_is_held, what="the predictor's turn")
        strike(slipway, running, victim, name, "minio server" if stage == "deleting" else PREDICTOR)
        slipway.stand_in_predictor()
        with suppress(psutil.NoSuchProcess):
            minio.resume()
        settle(slipway, running)
        if recover:
            recover(slipway, file)
    tears_down(slipway)


@pytest.mark.parametrize(
    "how", ["ctrl-c", *(pytest.param(name, marks=pytest.mark.faults) for name in ("SIGTERM", "SIGKILL"))]
)
def test_the_command_itself_is_stopped(slipway, file, how):
    slipway.stand_in_predictor("never_ready")
    running = slipway.start("up", file)
    one(slipway, PREDICTOR)
    if how == "SIGKILL":
        os.killpg(running.pid, signal.SIGKILL)
        settle(slipway, running)
        slipway.stand_in_predictor()
        converges(slipway, file)
        tears_down(slipway)
        return
    (os.killpg if how == "ctrl-c" else os.kill)(running.pid, signal.SIGINT if how == "ctrl-c" else signal.SIGTERM)
    assert "Everything that it made was removed" in finish(running, code=1).text
    slipway.assert_nothing_left()
    assert slipway.json("status", "m_v1")["reason"] == "Interrupted."


@pytest.mark.slow
def test_the_lock_of_a_living_update_is_left_alone(slipway, file):
    plain_stack(slipway, file)
    slipway.stand_in_predictor(hold="ready")
    running = slipway.start_pulumi("up", "--yes", "--skip-preview")
    one(slipway, PREDICTOR)
    assert "is still running" in slipway.run("up", file, code=1).text
    assert slipway.json("status", "m_v1")["status"] == "pending"
    teardown = slipway.start("destroy", "m_v1")
    slipway.stand_in_predictor()
    finish(running)
    finish(teardown)
    slipway.assert_nothing_left()


@pytest.mark.parametrize(
    "fault", ["undeletable", *(pytest.param(f, marks=pytest.mark.faults) for f in ("down", "full"))]
)
def test_s3_fails(slipway, file, minio, fault):
    with running_s3_proxy(minio) as proxy:
        slipway.platform(s3={"endpoint": proxy.access.endpoint})
        slipway.environment.update(AWS_ACCESS_KEY_ID=minio.access_key, AWS_SECRET_ACCESS_KEY=minio.secret_key)
        if fault != "undeletable":
            setattr(proxy, fault, True)
            assert "s3://slipway-models" in slipway.json("up", file, code=1)["error"]
            proxy.heal()
        converges(slipway, file)
        setattr(proxy, fault, ".safetensors" if fault == "undeletable" else True)
        if fault != "full":
            assert "s3://slipway-models" in slipway.json("destroy", "m_v1", code=1)["error"]
            status = slipway.json("status", "m_v1")
            assert status["status"] == "failed" and "teardown" in status["reason"]
            proxy.heal()
        tears_down(slipway, minio)


@pytest.mark.faults
@pytest.mark.parametrize("stage", ["preflight", "build"])
def test_the_hub_is_down(slipway, hub, file, stage):
    if stage == "build":
        slipway.run("check", file)
    hub.fail(503, ".safetensors" if stage == "build" else "", times=float("inf"))
    assert "503" in slipway.json("up", file, code=1)["error"]
    slipway.assert_nothing_left()
    hub.heal()
    converges(slipway, file)
    tears_down(slipway)


@pytest.mark.faults
def test_the_ports_are_taken_after_a_reboot(slipway, file):
    url = converges(slipway, file)["url"]
    ports = [urlsplit(address).port for address in (url, slipway.s3().endpoint)]
    slipway.reboot()
    with socket.create_server(("127.0.0.1", ports[0])), socket.create_server(("127.0.0.1", ports[1])):
        assert converges(slipway, file)["url"] != url
        tears_down(slipway)


@pytest.mark.faults
def test_the_submission_file_is_deleted(slipway, file):
    plain_stack(slipway, file)
    url = converges(slipway, file)["url"]
    file.unlink()
    assert "Cannot read" in slipway.pulumi("up", "--yes", "--skip-preview", code=PULUMI_FAILED).text
    assert ask(url).ok
    slipway.pulumi("destroy", "--yes", "--skip-preview")
    slipway.assert_nothing_left()
    assert json.loads(slipway.pulumi("stack", "output", "--json").stdout) == {}


# Each folder that can be on a disk of its own. "all" is the usual machine, with one disk for everything.
DISKS = ["all", "state", "journal", "stacks", "secrets", "locks", "s3", "cache", "tmp"]


@contextmanager
def on_a_small_disk(slipway, name, megabytes=64):
    own = {"all": slipway.home.root, "cache": slipway.cache, "tmp": slipway.folder / "tmp"}
    tools = (slipway.cache / "tools").resolve()
    with small_disk(own.get(name, slipway.home.root / name), megabytes) as disk:
        if name == "all":
            slipway.cache = disk.folder / "cache"
            slipway.environment.update(SLIPWAY_CACHE=str(slipway.cache), PULUMI_HOME=str(disk.folder / "pulumi"))
        if name in ("all", "cache"):
            slipway.cache.mkdir(exist_ok=True)
            (slipway.cache / "tools").symlink_to(tools)
        if name in ("all", "tmp"):
            (disk.folder / "tmp").mkdir()
            slipway.environment["TMPDIR"] = str(disk.folder / "tmp")
        try:
            yield disk
        finally:
            slipway.reboot()


def succeeds_or_names(disk, running):
    """A command may do without the disk. If it fails, it says which disk is full."""
    done = finish(running, code=(0, 1))
    print(running.args[1:], done.returncode, done.stderr)
    if done.returncode:
        [error] = document if isinstance(document := json.loads(done.stdout), list) else [document]
        assert error["code"] == "disk_full" and f"mounted at {disk.folder})" in error["error"], error
    return done.returncode == 0


@pytest.mark.faults
@pytest.mark.parametrize("name", DISKS)
def test_a_disk_is_full_before_a_command(slipway, file, name):
    def on_the_full_disk(*arguments):
        disk.fill()
        try:
            return succeeds_or_names(disk, slipway.start(*arguments, "--json"))
        finally:
            disk.free()

    with on_a_small_disk(slipway, name) as disk:
        on_the_full_disk("up", file)
        before = converges(slipway, file)
        slipway.submission("acme/tiny", profile="w8a8")
        has_moved = on_the_full_disk("up", file)
        assert (ask(before["url"]).headers["X-Slipway-Revision"] != before["revision"]) == has_moved
        assert has_moved == (name in ("secrets", "cache", "tmp"))  # Python takes another temporary folder
        # The reserve lets a teardown make room on the backend's own disk.
        assert on_the_full_disk("destroy", "m_v1") or name not in ("all", "state")
        tears_down(slipway)


@pytest.mark.faults
@pytest.mark.parametrize("name", ["all", "journal"])
def test_the_other_commands_on_a_disk_that_stays_full(slipway, file, name):
    def on_the_full_disk(*arguments):
        with disk.kept_full():
            succeeds_or_names(disk, slipway.start(*arguments, "--json"))
            assert ask(url).ok

    with on_a_small_disk(slipway, name) as disk:
        url = converges(slipway, file)["url"]
        channel = slipway.channel(m_v1=100)
        for arguments in (["deactivate", "m_v1"], ["redeploy", "m_v1"], ["submit", file], ["up", channel], ["gc"]):
            on_the_full_disk(*arguments)
        slipway.platform(lifetimes={"deactivate_after": "1s"})
        on_the_full_disk("expire", "--yes")
        slipway.platform()
        assert ask(slipway.json("up", channel)["url"]).ok
        slipway.run("destroy", "prod")
        tears_down(slipway)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("name", "stage", "stays_full"),
    [
        *(("all", stage, False) for stage in ("ready", "predict", "exit")),
        *((name, "predict", True) for name in ("all", "state", "journal", "stacks", "tmp")),
        ("state", "exit", True),
    ],
)
def test_a_disk_fills_during_an_update(slipway, file, name, stage, stays_full):
    with on_a_small_disk(slipway, name) as disk:
        before = converges(slipway, file)
        slipway.submission("acme/tiny", generation_params={"top_k": 3})
        slipway.stand_in_predictor(hold=stage)
        running = slipway.start("up", file, "--json")
        wait_until(slipway.predictor_is_held, what=stage)
        disk.fill()
        with disk.kept_full() if stays_full else nullcontext():
            slipway.stand_in_predictor()
            succeeds_or_names(disk, running)
            assert ask(before["url"]).ok
        disk.free()
        assert slipway.json("status", "m_v1")["status"] == "deployed"
        after = converges(slipway, file)
        assert after["url"] == before["url"] and after["revision"] != before["revision"]
        tears_down(slipway)


@pytest.mark.faults
@pytest.mark.parametrize("command", ["up", "destroy"])
def test_the_disk_fills_during_a_first_up_or_a_destroy(slipway, file, command):
    with on_a_small_disk(slipway, "all") as disk:
        if command == "destroy":
            converges(slipway, file)
        slipway.stand_in_predictor(hold="predict" if command == "up" else "exit")
        running = slipway.start(command, file, "--json")
        wait_until(slipway.predictor_is_held, what="the predictor")
        with disk.kept_full():
            slipway.stand_in_predictor()
            succeeds_or_names(disk, running)
        converges(slipway, file)
        tears_down(slipway)


@pytest.mark.faults
def test_plain_pulumi_truncates_a_checkpoint_on_a_full_disk(slipway, file):
    with on_a_small_disk(slipway, "state") as disk:
        plain_stack(slipway, file)
        url = converges(slipway, file)["url"]
        slipway.submission("acme/tiny", generation_params={"top_k": 3})
        slipway.stand_in_predictor(hold="predict")
        running = slipway.start_pulumi("up", "--yes", "--skip-preview")
        wait_until(slipway.predictor_is_held, what="the check")
        with disk.kept_full():
            slipway.stand_in_predictor()
            finish(running, code=PULUMI_FAILED)
        assert "unexpected end of JSON input" in slipway.pulumi("stack", "export", code=PULUMI_FAILED).text
        assert slipway.json("status", "m_v1")["status"] == "deployed" and ask(url).ok
        assert converges(slipway, file)["url"] == url
        slipway.pulumi("stack", "history")
        tears_down(slipway)


@pytest.mark.faults
@pytest.mark.parametrize("name", ["all", "s3"])
def test_a_build_that_does_not_fit_leaves_nothing(slipway, hub, wide, file, name):
    hub.publish("acme/wide", wide, copy=False)
    with on_a_small_disk(slipway, name, megabytes=40) as disk:
        url, used = converges(slipway, file)["url"], disk.used
        assert not succeeds_or_names(disk, slipway.start("up", slipway.submission("acme/wide", "wide_v1"), "--json"))
        assert disk.used < used + 2**20
        assert [path.name.partition(".")[0] for path in slipway.home.stacks.iterdir()] == ["m_v1"]
        assert ask(url).ok
        tears_down(slipway)
