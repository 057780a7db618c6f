"""Opens and cleans Pulumi's own files in a folder or S3 backend."""

import re
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

from stack_state.backends import PROJECT, backend_folder
from storage.store import S3Access, Store, open_store

_S3_OPTIONS = {"endpoint", "region", "awssdk", "disableSSL", "disable_https", "s3ForcePathStyle", "use_path_style"}


def open_pulumi_folder(url: str, may_be_absent: bool = False) -> Store | None:
    """Returns the backend's `.pulumi` folder, or None for a backend that only Pulumi can open."""
    if root := backend_folder(url):
        return open_store(str(root / ".pulumi")) if root.is_absolute() and (may_be_absent or root.is_dir()) else None
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query))
    if parts.scheme != "s3" or not options.keys() <= _S3_OPTIONS:
        return None
    from storage.s3 import S3Store

    endpoint = options.get("endpoint")
    if endpoint and "://" not in endpoint:
        is_plain = "true" in (options.get("disableSSL"), options.get("disable_https"))
        endpoint = f"{'http' if is_plain else 'https'}://{endpoint}"
    store = S3Store(f"s3://{parts.netloc}{parts.path.rstrip('/')}/.pulumi", S3Access(endpoint, options.get("region")))
    return store if store.bucket_exists() else None


def remove_backups(url: str, stack: str) -> None:
    """Deletes the copies of a destroyed stack's state, which `pulumi stack rm` keeps."""
    if files := open_pulumi_folder(url):
        # Never the checkpoint itself, which a new stack of the same name may have by now. A killed write leaves a .tmp.
        copy = re.compile(rf".*/{re.escape(stack)}\.json(\.gz|\.zst)?\.(bak|\d+|\w+\.tmp)(\.attrs)?")
        copies = [entry.key for entry in files.entries(f"stacks/{PROJECT}/") if copy.fullmatch(entry.key)]
        files.delete([*copies, *(entry.key for entry in files.entries(f"backups/{PROJECT}/{stack}/"))])
    if folder := backend_folder(url):
        with suppress(OSError):
            (folder / ".pulumi" / "backups" / PROJECT / stack).rmdir()
