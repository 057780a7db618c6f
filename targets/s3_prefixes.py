"""Assigns each S3 prefix to one stack with a marker object, since two ids or two backends can have the same prefix."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from stack_state.site import HISTORY_PREFIX, Site
from storage.manifest import MANIFEST, remove_artifact
from storage.store import Store
from submission.errors import RefusedError
from submission.plan import stack_prefix
from submission.spec import Role
from targets.buckets import open_bucket
from targets.host import Leftover

if TYPE_CHECKING:
    from storage.s3 import S3Store

MARKER = "slipway-owner.json"
ROLES: tuple[Role, ...] = ("model", "reward")
_ARTIFACT_FOLDER = re.compile(r"[0-9a-f]{24}")


class PrefixOwner(BaseModel):
    submission_id: str
    # The stack's owner id.
    backend: str


def read_owner(store: Store) -> PrefixOwner | None:
    try:
        return PrefixOwner.model_validate_json(store.get(MARKER) or b"")
    except ValidationError:
        return None


def claim(site: Site, role: Role) -> None:
    """Makes the prefix the stack's own, or refuses. Nothing is ever deleted under a prefix that was refused."""
    store, own = _stack_store(site, role), _as_owner(site)
    if (owner := read_owner(store)) == own:
        return
    if owner is None:
        foreign = next((entry for entry in store.entries() if entry.key != MARKER), None)
        if foreign:
            raise RefusedError(
                f"{store.uri} holds objects that Slipway did not make, such as {foreign.key}. "
                "Move them, or choose another submission_id."
            )
        store.put_if_absent(MARKER, own.model_dump_json().encode())
    if (owner := read_owner(store)) != own:
        name = owner.submission_id if owner else "an unknown stack"
        where = " of another Pulumi backend or program" if owner and owner.backend != own.backend else ""
        raise RefusedError(
            f"{store.uri} belongs to {name}{where}. Choose another submission_id, or destroy that stack first."
        )


def release(site: Site, role: Role) -> None:
    """Removes the stack's artifacts and then its marker, if the prefix is its own."""
    store = _stack_store(site, role)
    if read_owner(store) == _as_owner(site):
        for folder in _artifact_folders(store):
            remove_artifact(store.with_prefix(f"{store.prefix}{folder}/"))
        store.delete([MARKER])
        store.purge(MARKER)


def clear_artifact(site: Site, role: Role, digest: str) -> None:
    """Removes one artifact, unless the prefix has passed to another stack, which may have the same digest."""
    store = _stack_store(site, role)
    if read_owner(store) == _as_owner(site):
        remove_artifact(store.with_prefix(f"{store.prefix}{digest}/"))


def leftovers(site: Site) -> list[Leftover]:
    """Lists the prefixes with a marker in the site's buckets, whichever stack owns them."""
    buckets = [open_bucket(site, bucket) for bucket in site.buckets]
    stores = [
        each.with_prefix(f"{name}/") for each in buckets for name in each.folders() if f"{name}/" != HISTORY_PREFIX
    ]
    with ThreadPoolExecutor(16) as pool:
        owners = zip(stores, pool.map(read_owner, stores), strict=True)
        return [Leftover(owner.submission_id, owner.backend, store.uri) for store, owner in owners if owner]


def has_finished_artifact(site: Site) -> bool:
    store = _stack_store(site, "model")
    return read_owner(store) == _as_owner(site) and any(
        store.entry(f"{name}/{MANIFEST}") for name in _artifact_folders(store)
    )


def _artifact_folders(store: Store) -> list[str]:
    return list(filter(_ARTIFACT_FOLDER.fullmatch, store.folders()))


def _stack_store(site: Site, role: Role) -> "S3Store":
    return open_bucket(site, site.bucket(role), stack_prefix(site.submission_id, role))


def _as_owner(site: Site) -> PrefixOwner:
    return PrefixOwner(submission_id=site.submission_id, backend=site.owner_id)
