"""Commands that write a user's files, on a real disk that is full. The fault matrix has those that change stacks."""

import json

import pytest
from typer.testing import CliRunner

from cli.main import app
from fleet.channel_file import rewrite_shares
from fleet.core import Fleet
from quantize.build import build
from submission.channel import ChannelSpec
from submission.errors import DiskFullError, SlipwayError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.disks import small_disk


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIPWAY_HOME", str(tmp_path / "home"))
    with small_disk(tmp_path / "disk", megabytes=4) as disk:
        yield disk


def contents(disk):
    disk.free()
    return {path.name: path.read_text() for path in disk.folder.iterdir()}


@pytest.mark.parametrize("command", ["init", "submit", "report"])
def test_the_users_file_stays_as_it_was(disk, model, command):
    (file := disk.folder / "m.yaml").write_text(text := f"model_repo: {model}\nsubmission_id: m_v1\n")
    Fleet(None).stack_journal("m_v1").record_failure(SlipwayError("It failed."))
    arguments = {"init": [model, "--force", "-o"], "submit": [file, "--write"], "report": ["m_v1", "-o"]}[command]
    disk.fill()
    result = CliRunner().invoke(app, [command, *map(str, arguments), str(file), "--json"])
    error = json.loads(result.stdout)
    assert (result.exit_code, error["code"], error["retryable"]) == (1, "disk_full", True)
    assert f"The disk that holds {file} is full" in error["error"]
    assert contents(disk) == {"m.yaml": text}


def test_a_channels_file_keeps_its_old_shares(disk):
    (file := disk.folder / "prod.yaml").write_text(text := "channel: prod\ntraffic: {a_v1: 100}\n")
    disk.fill()
    with pytest.raises(DiskFullError, match="is full, so the file is unchanged"):
        rewrite_shares(file, ChannelSpec(channel="prod", traffic={"a_v2": 100}))
    assert contents(disk) == {"prod.yaml": text}


def test_a_build_into_a_folder_leaves_only_what_was_there(disk, model, tmp_path):
    size = build(str(model), str(tmp_path / "artifact")).manifest.size
    (disk.folder / "notes.txt").write_text("mine")
    disk.fill(leave=size)  # the shards fit, and the files that follow them do not
    with pytest.raises(DiskFullError, match=f"mounted at {disk.folder}"):
        build(str(model), str(disk.folder))
    assert contents(disk) == {"notes.txt": "mine"}
    assert build(str(model), str(disk.folder)).how == "built"
