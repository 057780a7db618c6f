"""Damage that a full disk leaves in a folder backend. The real Pulumi writes the backend, and judges each repair.

The fault matrix has the same damage done by a real full disk.
"""

import gzip
import json
import os
import shutil
import socket
from datetime import UTC, datetime

import pytest

from fleet.automation.backend import Backend
from fleet.automation.checkpoint_repair import StackFiles
from fleet.automation.login import Login
from fleet.automation.pulumi_cli import open_pulumi_cli
from submission.errors import SlipwayError

pytestmark = pytest.mark.heavy


def login(folder):
    url = f"file://{folder}"
    return Login(url, None, {"PULUMI_BACKEND_URL": url, "PULUMI_CONFIG_PASSPHRASE": "p"})


def pulumi(files, *arguments):
    with open_pulumi_cli(login(files.root.parent).environment) as engine:
        return engine.run(*arguments, "--stack", "m_v1")


def version(files):
    return Backend(login(files.root.parent).url, lambda: login(files.root.parent)).state("m_v1").outputs.get("version")


def truncate(path, size):
    """As Pulumi does it: by a rename, which leaves other links to the file whole."""
    data = path.read_bytes()[:size]
    path.unlink()
    path.write_bytes(data)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Version 1 is in the history, version 2 in the `.bak` file, and version 3 in the checkpoint."""
    folder = tmp_path_factory.mktemp("backend")
    with open_pulumi_cli(login(folder).environment) as engine:
        engine.run("stack", "init", "m_v1")
        root = {"urn": "urn:pulumi:m_v1::slipway::pulumi:pulumi:Stack::slipway-m_v1", "type": "pulumi:pulumi:Stack"}
        for number in (1, 2, 3):
            deployment = {"resources": [root | {"outputs": {"version": number, "text": "猫"}}]}
            (engine.folder / "state.json").write_text(json.dumps({"version": 3, "deployment": deployment}))
            engine.run("stack", "import", "--file", "state.json")
            if number == 1:
                engine.run("refresh", "--yes", "--skip-preview")
    return folder


@pytest.fixture
def files(written, tmp_path):
    return StackFiles.for_stack(f"file://{shutil.copytree(written, tmp_path / 'state')}", "m_v1")


def backup(files):
    return files.checkpoint.with_name("m_v1.json.bak")


def lock(files, name, text):
    (path := files.root / "locks/organization/slipway/m_v1" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (0, 0))
    return path


def test_a_sound_stack_is_left_as_it_is(files):
    before = {path: path.stat().st_mtime_ns for path in files.root.rglob("*")}
    files.repair()
    assert {path: path.stat().st_mtime_ns for path in files.root.rglob("*")} == before


def test_a_checkpoint_that_is_cut_at_any_byte_is_restored(files):
    whole = files.checkpoint.read_bytes()
    files.keep_copy()
    for size in range(len(whole.rstrip())):
        truncate(files.checkpoint, size)
        files.repair()
        assert files.checkpoint.read_bytes() == whole, size
    assert files.was_restored


def test_the_newest_whole_copy_is_used(files):
    truncate(files.checkpoint, 100)
    assert version(files) == 2
    for path in (files.checkpoint, backup(files)):
        truncate(path, 0)
    assert version(files) == 1


def test_a_truncated_checkpoint_never_replaces_the_kept_copy(files):
    files.keep_copy()
    truncate(files.checkpoint, 100)
    files.keep_copy()
    files.drop_copy()
    assert version(files) == 3


def test_a_compressed_checkpoint_is_restored(files):
    plain = files.checkpoint
    plain.with_name("m_v1.json.gz.bak").write_bytes(data := gzip.compress(plain.read_bytes()))
    plain.with_name("m_v1.json.gz").write_bytes(data[:200])
    plain.unlink()
    assert version(files) == 3


@pytest.mark.parametrize("has_succeeded", [True, False])
def test_without_a_copy_only_a_stack_that_never_succeeded_starts_again(files, has_succeeded):
    for path in [*files.root.rglob("m_v1*.json"), backup(files)]:
        if not (has_succeeded and path.name.endswith(".history.json")):
            truncate(path, 50)
    if has_succeeded:
        with pytest.raises(SlipwayError, match="was cut short, and the backend has no whole copy"):
            version(files)
        assert files.checkpoint.stat().st_size == 50
    else:
        assert version(files) is None and files.was_restored
        assert json.loads(pulumi(files, "stack", "history", "--json")) == []


def test_the_checkpoint_of_a_running_update_is_left_to_it(files):
    holder = {"pid": os.getpid(), "hostname": socket.gethostname(), "timestamp": datetime.now(UTC).isoformat()}
    held = lock(files, "a.json", json.dumps(holder))
    truncate(files.checkpoint, 100)
    files.repair()
    assert held.exists() and files.checkpoint.stat().st_size == 100


def test_unfinished_locks_and_attributes_stop_nothing(files):
    lock(files, "a.json.18f4c01e2e4b0410.tmp", "")
    lock(files, "b.json", '{"pid": 1')
    truncate(files.checkpoint.with_name("m_v1.json.attrs"), 20)
    truncate(files.root / "meta.yaml", 0)
    pulumi(files, "refresh", "--yes", "--skip-preview")
    assert version(files) == 3
