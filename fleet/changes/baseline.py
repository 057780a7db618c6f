"""Stores a deploy workflow's baseline: the commit that it counts changes from. A baseline never expires."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from fleet.changes.git_history import Baseline, head_commit, is_in_history
from fleet.core import Fleet
from stack_state.journal import parse_or_none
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
    """Records that a run is about to deploy HEAD. A later run must know that, even if a force-push drops the commit."""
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
    return parse_or_none(_BaselineDocument, data) or _BaselineDocument(name=name)


def _store(fleet: Fleet) -> Store:
    return host_for(fleet.platform).updates.baseline_store(Site.for_platform(fleet.platform))


def _key(fleet: Fleet, name: str) -> str:
    return f"{fleet.backend_fingerprint}.{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}.json"
