"""Archives of what vLLM has compiled, which spare later models of the same config that work.

They hold code, so each is signed, and one that fails the check is ignored.
"""

import hashlib
import hmac
import io
import json
import logging
import tarfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from submission.settings.engines import COMPILE_CACHE_DAYS

log = logging.getLogger(__name__)

_SIGNATURE_BYTES = 32
_MAX_ARCHIVE_BYTES = 2**30
_LIFETIME_SECONDS = COMPILE_CACHE_DAYS * 86_400
# This file describes one machine's GPUs, not a model.
_MACHINE_SPECIFIC = "gpu_p2p_access_cache"


def archive_name(*factors: object) -> str:
    return hashlib.sha256(json.dumps(factors, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class CompileCache:
    folder: Path
    # Empty where only this user can write to `folder`. The signature then guards against damage alone.
    key: str = field(default="", repr=False)

    def restore(self, name: str, root: Path) -> bool:
        """Unpacks an archive into `root`, and returns whether there was a sound one."""
        self._remove_expired()
        try:
            if (path := self.folder / name).stat().st_size > _MAX_ARCHIVE_BYTES:
                raise ValueError("it is too large")
            data = path.read_bytes()
            if not hmac.compare_digest(data[:_SIGNATURE_BYTES], self._sign(name, data[_SIGNATURE_BYTES:])):
                raise ValueError("it is damaged, or was not written by one of this platform's engines")
            with tarfile.open(fileobj=io.BytesIO(data[_SIGNATURE_BYTES:])) as archive:
                if time.time() - float(archive.pax_headers["created"]) > _LIFETIME_SECONDS:
                    raise ValueError("it has expired")
                archive.extractall(root, filter="data")
                _relocate(root, archive.pax_headers["root"])
        except FileNotFoundError:
            return False
        except (OSError, ValueError, tarfile.TarError) as error:
            log.warning("vLLM compiles anew, since the archive %s cannot be used: %s.", name, error)
            FolderStore(root).clear()
            return False
        return True

    def save(self, name: str, root: Path) -> bool:
        """Packs `root`, and returns whether that worked. If not, the next model only has to compile too."""
        packed, headers = io.BytesIO(), {"created": str(time.time()), "root": str(root)}
        try:
            with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1, pax_headers=headers) as archive:
                archive.add(root, ".", filter=lambda entry: None if _MACHINE_SPECIFIC in entry.name else entry)
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            FolderStore(self.folder).put(name, self._sign(name, packed.getvalue()) + packed.getvalue())
        except (OSError, SlipwayError) as error:
            log.warning("What vLLM has compiled cannot be kept: %s", error)
            return False
        return True

    def _sign(self, name: str, archive: bytes) -> bytes:
        return hmac.digest(self.key.encode(), name.encode() + archive, "sha256")

    def _remove_expired(self) -> None:
        for path in self.folder.glob("*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _LIFETIME_SECONDS:
                    path.unlink()


def _relocate(root: Path, old_root: str) -> None:
    """Corrects Triton's lists of files, which have absolute paths."""
    old, new = (json.dumps(f"{each}/")[:-1] for each in (old_root, root))
    for path in root.rglob("__grp__*"):
        path.write_text(path.read_text().replace(old, new))
