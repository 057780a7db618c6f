"""The commit that a deploy workflow counts changes from. It is kept with the platform, where nothing expires it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fleet.core import Fleet
from fleet.history import Baseline, head_commit, is_in_history
from storage.folder import FolderStore
from storage.store import Store
from targets.site import Site

# Outside the journal's prefix, whose objects a lifecycle rule deletes.
_PREFIX = "_baselines/"


class _Document(BaseModel):
    name: str
    commit: str | None = None
    attempted: list[str] = []


def read(fleet: Fleet, name: str) -> Baseline:
    document = _parse(name, _store(fleet).get(_key(fleet, name)))
    return Baseline(document.commit, tuple(document.attempted))


def begin(fleet: Fleet, name: str, repository: Path) -> None:
    """Records that HEAD may be deployed in part, which a later run must know even if a forced push drops the commit."""
    head = head_commit(repository)

    def add_head(document: _Document) -> _Document:
        others = [commit for commit in document.attempted if not is_in_history(repository, commit)]
        return _Document(name=name, commit=document.commit, attempted=[*others, head])

    _update(fleet, name, add_head)


def finish(fleet: Fleet, name: str, repository: Path) -> None:
    """Records that everything up to HEAD has been deployed and pruned."""
    head = head_commit(repository)
    _update(fleet, name, lambda _: _Document(name=name, commit=head))


def _update(fleet: Fleet, name: str, change: Callable[[_Document], _Document]) -> None:
    _store(fleet).update(_key(fleet, name), lambda data: change(_parse(name, data)).model_dump_json().encode())


def _parse(name: str, data: bytes | None) -> _Document:
    """Without a readable baseline, the whole history counts. That costs time and misses nothing."""
    try:
        return _Document.model_validate_json(data or b"")
    except ValidationError:
        return _Document(name=name)


def _store(fleet: Fleet) -> Store:
    site = Site.shared(fleet.platform)
    if site.target == "local":
        return FolderStore(fleet.home.make(fleet.home.root / "baselines"))
    return site.store(site.models_bucket, _PREFIX)


def _key(fleet: Fleet, name: str) -> str:
    return f"{fleet.fingerprint}.{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}.json"
