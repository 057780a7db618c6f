"""Opens a store from its URI or path. Other packages import the store types from here."""

from pathlib import Path

from storage.folder_store import FolderStore
from storage.objects import ObjectInfo, S3Access, Store, Write, is_loopback

__all__ = ["ObjectInfo", "S3Access", "Store", "Write", "is_loopback", "open_store"]


def open_store(uri: str, access: S3Access | None = None) -> Store:
    if uri.startswith("s3://"):
        from storage.s3 import S3Store  # boto3 takes a fifth of a second to import

        return S3Store(uri, access or S3Access())
    return FolderStore(Path(uri))
