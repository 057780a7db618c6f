import errno

import pytest

from components.progress import Message, ProgressPipe
from storage.folder_store import FolderStore
from submission.disk import is_full, write_atomically
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.unexpected_errors import to_slipway_error
from tests.support.disks import small_disk


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", megabytes=2) as disk:
        yield disk


def test_a_users_file_keeps_its_mode_and_its_link(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o640)
    (link := tmp_path / "link").symlink_to(file)
    write_atomically(link, b"new")
    assert (file.read_text(), file.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o640, True)
    assert sorted(tmp_path.iterdir()) == [file, link]


@pytest.mark.parametrize("write", [write_atomically, lambda path, data: FolderStore(path.parent).put(path.name, data)])
@pytest.mark.parametrize("name", ["old", "new"])
def test_a_write_that_does_not_fit_changes_nothing(disk, write, name):
    (disk.folder / "old").write_text("kept")
    assert not is_full(disk.folder / name)
    disk.fill(leave=4096)
    assert is_full(disk.folder / name)
    with pytest.raises(DiskFullError, match=f"mounted at {disk.folder}"):
        write(disk.folder / name, bytes(20_000))
    disk.free()
    assert {path.name: path.read_text() for path in disk.folder.iterdir()} == {"old": "kept"}


def test_a_message_that_is_cut_short_spoils_no_later_one(disk):
    channel = ProgressPipe(disk.folder)
    disk.fill(leave=4096)
    for _ in range(2):
        channel.send(Message(kind="note", text="x" * 10_000))
    disk.free()
    channel.send(Message(kind="error", text="the cause"))
    assert [message.text for message in channel.receive()] == ["the cause"]


@pytest.mark.parametrize(
    ("cause", "code"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "disk_full"),
        (OSError(errno.EDQUOT, "Disk quota exceeded", "/some/file"), "disk_full"),
        (SlipwayError("Cannot write a to s3://b/: XMinioStorageFull (full)."), "disk_full"),
        (RefusedError("The template says 'no space left on device'."), "invalid_input"),
        (OSError(errno.EACCES, "Permission denied"), "failed"),
    ],
)
def test_the_code_of_an_error(cause, code):
    assert to_slipway_error(cause).code == code
