"""Whose a stack's S3 name is. Two ids, or two backends, can arrive at one name; a marker gives it to the first."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from storage.journal import HISTORY_PREFIX
from storage.manifest import MANIFEST, remove_artifact
from storage.store import Store
from submission.errors import RefusedError
from submission.plan import stack_prefix
from submission.spec import Role
from targets.host import Leftover
from targets.site import Site

if TYPE_CHECKING:
    from storage.s3 import S3Store

MARKER = "slipway-owner.json"
ROLES: tuple[Role, ...] = ("model", "reward")
_ARTIFACT_FOLDER = re.compile(r"[0-9a-f]{24}")


class Owner(BaseModel):
    submission_id: str
    backend: str


def owner_of(store: Store) -> Owner | None:
    try:
        return Owner.model_validate_json(store.get(MARKER) or b"")
    except ValidationError:
        return None


def claim(site: Site, role: Role) -> None:
    """Makes the stack's prefix its own, or refuses. Nothing is ever deleted under a prefix that was refused."""
    store, me = _stack_store(site, role), _as_owner(site)
    if (owner := owner_of(store)) == me:
        return
    if owner is None:
        stranger = next((entry for entry in store.entries() if entry.key != MARKER), None)
        if stranger:
            raise RefusedError(
                f"{store.uri} holds objects that Slipway did not make, such as {stranger.key}. "
                "Move them, or choose another submission_id."
            )
        store.put_new(MARKER, me.model_dump_json().encode())
    if (owner := owner_of(store)) != me:
        name = owner.submission_id if owner else "an unknown stack"
        where = " of another Pulumi backend or program" if owner and owner.backend != me.backend else ""
        raise RefusedError(
            f"{store.uri} belongs to {name}{where}. Choose another submission_id, or destroy that first."
        )


def release(site: Site, role: Role) -> None:
    """Removes the stack's artifacts and then its marker, if the prefix is its own."""
    store = _stack_store(site, role)
    if owner_of(store) == _as_owner(site):
        for folder in _artifacts(store):
            remove_artifact(store.at(f"{store.prefix}{folder}/"))
        store.delete([MARKER])
        store.purge(MARKER)


def clear_artifact(site: Site, role: Role, digest: str) -> None:
    """If the prefix is the stack's own. It may have passed to another, who can have an artifact of the same digest."""
    store = _stack_store(site, role)
    if owner_of(store) == _as_owner(site):
        remove_artifact(store.at(f"{store.prefix}{digest}/"))


def leftovers(site: Site) -> list[Leftover]:
    """The marked prefixes in the buckets of `site`, whoever's they are."""

    def marked(store: "S3Store") -> Leftover | None:
        owner = owner_of(store)
        return Leftover(owner.submission_id, owner.backend, store.uri) if owner else None

    buckets = [site.store(bucket) for bucket in site.buckets]
    stores = [each.at(f"{name}/") for each in buckets for name in each.folders() if f"{name}/" != HISTORY_PREFIX]
    with ThreadPoolExecutor(16) as pool:
        return list(filter(None, pool.map(marked, stores)))


def has_finished_artifact(site: Site) -> bool:
    store = _stack_store(site, "model")
    return owner_of(store) == _as_owner(site) and any(store.entry(f"{name}/{MANIFEST}") for name in _artifacts(store))


def _artifacts(store: Store) -> list[str]:
    return list(filter(_ARTIFACT_FOLDER.fullmatch, store.folders()))


def _stack_store(site: Site, role: Role) -> "S3Store":
    return site.store(site.bucket(role), stack_prefix(site.submission_id, role))


def _as_owner(site: Site) -> Owner:
    return Owner(submission_id=site.submission_id, backend=site.backend)
