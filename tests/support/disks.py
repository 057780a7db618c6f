"""A small real disk, which a test can fill."""

import errno
import os
import subprocess
import threading
from contextlib import contextmanager

import pytest


class Disk:
    def __init__(self, folder):
        self.folder, self._filler = folder, folder / ".filler"

    def fill(self, leave=0):
        assert os.path.ismount(self.folder)
        with self._filler.open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(2**20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            filler.truncate(filler.seek(0, os.SEEK_END) - leave)

    def free(self):
        self._filler.unlink(missing_ok=True)

    @contextmanager
    def kept_full(self):
        """Takes whatever is freed, as a runaway log would."""
        done = threading.Event()

        def refill():
            while not done.wait(0.01):
                self.fill()

        self.fill()
        thread = threading.Thread(target=refill)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.free()

    @property
    def used(self):
        """The bytes of everything but the filler."""
        disk = os.statvfs(self.folder)
        filler = self._filler.stat().st_size if self._filler.exists() else 0
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize - filler


@contextmanager
def small_disk(folder, megabytes):
    folder.mkdir(parents=True, exist_ok=True)
    try:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder], check=True, capture_output=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"A tmpfs cannot be mounted here; try `unshare -rm pytest`. {getattr(error, 'stderr', error)}")
    try:
        yield Disk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
