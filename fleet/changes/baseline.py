"""Stores the commit that a deploy workflow counts changes from. It is kept with the platform, and never expires."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fleet.changes.git_history import Baseline, head_commit, is_in_history
from fleet.core import Fleet
from stack_state.site import Site
from storage.store import Store
from targets.hosts import host_for


class _BaselineDocument(BaseModel):
    name: str
    commit: str | None = None
    attempted: list[str] = []


def read(fleet: Fleet, name: str) -> Baseline:
    document = _parse(name, _store(fleet).get(_key(fleet, name)))
    return Baseline(document.commit, tuple(document.attempted))


def begin(fleet: Fleet, name: str, repository: Path) -> None:
    """Records that HEAD may be deployed in part, which a later run must know even if a forced push drops the commit."""
    head = head_commit(repository)

    def add_head(document: _BaselineDocument) -> _BaselineDocument:
        others = [commit for commit in document.attempted if not is_in_history(repository, commit)]
        return _BaselineDocument(name=name, commit=document.commit, attempted=[*others, head])

    _update(fleet, name, add_head)


def finish(fleet: Fleet, name: str, repository: Path) -> None:
    """Records that everything up to HEAD has been deployed and pruned."""
    head = head_commit(repository)
    _update(fleet, name, lambda _: _BaselineDocument(name=name, commit=head))


def _update(fleet: Fleet, name: str, change: Callable[[_BaselineDocument], _BaselineDocument]) -> None:
    _store(fleet).update(_key(fleet, name), lambda data: change(_parse(name, data)).model_dump_json().encode())


def _parse(name: str, data: bytes | None) -> _BaselineDocument:
    """Treats an unreadable baseline as none. The whole history then counts, which is slower and misses nothing."""
    try:
        return _BaselineDocument.model_validate_json(data or b"")
    except ValidationError:
        return _BaselineDocument(name=name)


def _store(fleet: Fleet) -> Store:
    return host_for(fleet.platform).updates.baseline_store(Site.for_platform(fleet.platform))


def _key(fleet: Fleet, name: str) -> str:
    return f"{fleet.fingerprint}.{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}.json"
