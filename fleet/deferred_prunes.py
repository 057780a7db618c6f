"""Remembers the stacks whose files are gone but which `prune` has spared for a rollback, so that a later run ends them.

A workflow counts changes from its last run, and so sees a file's deletion only once.
"""

from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from fleet.automation.workspace import Listener, ignore_progress
from fleet.changes.git_history import has_commit, head_commit, repository_root
from fleet.core import Fleet
from fleet.listing import Entry
from fleet.teardown import Teardown, destroy
from stack_state import expiry
from stack_state.journal import parse_or_none
from stack_state.site import Site
from stack_state.snapshot import StackSnapshot
from storage.store import Store
from targets.channels import reason_to_keep
from targets.hosts import host_for


class _Deferred(BaseModel):
    # A commit that identifies the repository.
    commit: str
    # When the stack was last changed. A later change means that someone still wants it.
    changed: float


class _Document(BaseModel):
    stacks: dict[str, _Deferred] = {}


def defer(fleet: Fleet, identifier: str, changed: float, repository: Path) -> None:
    entry = _Deferred(commit=head_commit(repository), changed=changed)
    _update(fleet, lambda stacks: stacks | {identifier: entry})


def pending(fleet: Fleet, repository: Path) -> list[str]:
    return [
        name for name, each in _parse(_store(fleet).get(_key(fleet))).items() if has_commit(repository, each.commit)
    ]


def finish(fleet: Fleet, identifier: str, repository: Path, listener: Listener = ignore_progress) -> Teardown:
    """Destroys the stack if no channel needs it any more. It forgets one that has a file again, or has changed."""
    deferred, is_wanted = _parse(_store(fleet).get(_key(fleet))).get(identifier), False

    def objection(entry: Entry, state: StackSnapshot | None) -> str | None:
        nonlocal is_wanted
        if not (entry.stack and state and state.record):
            return None
        has_file = bool(state.record.origin and (repository_root(repository) / state.record.origin).exists())
        if is_wanted := has_file or not deferred or entry.stack.changed != deferred.changed:
            return "it has a file again" if has_file else "it has changed since its file was deleted"
        return reason_to_keep(host_for(entry.stack.site).channels.states(entry.stack.site), entry.stack.site)

    done = destroy(fleet, identifier, listener, if_exists=True, objection=objection)
    if done.status != "kept":
        expiry.clear_markers(fleet.stack_journal(identifier))
    if is_wanted or done.status != "kept":
        _update(fleet, lambda stacks: {name: each for name, each in stacks.items() if name != identifier})
    return done


def _update(fleet: Fleet, change: Callable[[dict[str, _Deferred]], dict[str, _Deferred]]) -> None:
    _store(fleet).update(_key(fleet), lambda data: _Document(stacks=change(_parse(data))).model_dump_json().encode())


def _parse(data: bytes | None) -> dict[str, _Deferred]:
    return (parse_or_none(_Document, data) or _Document()).stacks


def _store(fleet: Fleet) -> Store:
    return host_for(fleet.platform).updates.baseline_store(Site.for_platform(fleet.platform))


def _key(fleet: Fleet) -> str:
    return f"{fleet.backend_fingerprint}.deferred.json"
