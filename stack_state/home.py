"""The layout of `SLIPWAY_HOME`, which is a stored format."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from storage.folder_store import FolderStore
from submission.disk import raising_disk_full_error
from submission.errors import SlipwayError


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def default(cls) -> "Home":
        return cls(Path(os.environ.get("SLIPWAY_HOME") or user_data_path("slipway")).expanduser().resolve())

    @property
    def state(self) -> Path:
        """The folder of the Pulumi backend that is used unless the user has one."""
        return self.root / "state"

    @property
    def backend(self) -> str:
        return f"file://{self.state}"

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def s3(self) -> Path:
        return self.root / "s3"

    @property
    def stacks(self) -> Path:
        """The folder that has a subfolder for each live stack, with its model cache, logs and route."""
        return self.root / "stacks"

    @property
    def engines(self) -> Path:
        """The folder that has a subfolder for each shared engine, with its model cache, log and address."""
        return self.root / "engines"

    @property
    def pool(self) -> Path:
        """The folder of the servers that may outlive their engine as spares. An engine's folder then links to one."""
        return self.root / "pool"

    @property
    def leases(self) -> Path:
        return self.root / "leases"

    @property
    def locks(self) -> Path:
        return self.root / "locks"

    def make(self, folder: Path) -> Path:
        """Creates `folder`, which lies in SLIPWAY_HOME, so that only the user can read it."""
        try:
            with raising_disk_full_error(folder):
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SlipwayError(
                f"Cannot create {folder}: {error.strerror}. Set SLIPWAY_HOME to another folder."
            ) from None
        return folder

    def lock(self, name: str) -> Path:
        """Returns the path of a lock file, without taking the lock."""
        return self.make(self.locks) / name

    def secret(self, name: str) -> Path:
        """Returns the path of a file that holds a random value, and creates it on first use."""
        folder = self.make(self.root / "secrets")
        if not (folder / name).exists():
            FolderStore(folder).put_if_absent(name, secrets.token_hex(16).encode())
            (folder / name).chmod(0o600)
        return folder / name
