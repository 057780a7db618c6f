import socket
import subprocess
import sys
import time

import psutil
import pytest

from targets import processes
from tests.support.minio import wait_until

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def test_stop_reaches_everything_under_a_tag_and_nothing_beside_it(tmp_path):
    mine = processes.start(tmp_path / "m-v1" / "predictor", SLEEP, {})
    neighbour = processes.start(tmp_path / "m-v10" / "predictor", SLEEP, {})
    stranger = subprocess.Popen([*SLEEP, str(tmp_path / "m-v1" / "predictor")])
    try:
        processes.stop(tmp_path / "m-v1")
        assert (mine.wait(), neighbour.poll(), stranger.poll()) == (-15, None, None)
    finally:
        neighbour.kill()
        stranger.kill()


def test_stop_kills_what_ignores_it_and_children_that_dropped_their_tag(tmp_path):
    script = "trap '' TERM; env -i sleep 600 & echo $!; wait"
    stubborn = processes.start(tmp_path / "p", ["sh", "-c", script], {}, pipe_output=True)
    child = psutil.Process(int(stubborn.stdout.readline()))
    wait_until(lambda: child.name() == "sleep")
    processes.stop(tmp_path, grace=0.1)
    assert not processes.is_alive(child)
    assert stubborn.wait() is not None


def test_secrets_are_passed_on_only_by_name(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "PULUMI_CONFIG_PASSPHRASE", "SLIPWAY_API_KEY"):
        monkeypatch.setenv(name, "hush")
    processes.start(tmp_path / "p", ["env"], {"GIVEN": "1"}).wait()
    assert "GIVEN=1" in processes.log_tail(tmp_path / "p")
    assert "hush" not in processes.log_tail(tmp_path / "p")


def test_a_port_is_kept_while_it_is_free():
    with processes.listen() as first:
        host, port = first.getsockname()
        with processes.listen(port) as second:
            assert second.getsockname()[1] != port
    with processes.listen(port) as again:
        assert again.getsockname() == (host, port) == ("127.0.0.1", port)
        socket.create_connection((host, port)).close()


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_tied_process_ends_with_its_starter_unless_it_was_kept(tmp_path, is_kept):
    tag = tmp_path / "tied"
    script = f"""
import pathlib
from targets.local import supervised
tag = pathlib.Path({str(tag)!r})
supervised.start(tag, {SLEEP!r}, {{}}, dies_with_caller=True)
{"supervised.enable_restarts(tag)" if is_kept else ""}
input()
"""
    try:
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as starter:
            wait_until(lambda: len(processes.tagged(tag)) == 2)
            starter.kill()
        time.sleep(0.5)
        wait_until(lambda: len(processes.tagged(tag)) == 2 * is_kept)
    finally:
        processes.stop(tag, grace=0)
