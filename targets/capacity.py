"""Reservations under the platform's `capacity`, which caps the number of endpoints. Each endpoint takes one place.

An endpoint appears long after its update was admitted, so counting endpoints would let two updates take the last place.
Each update therefore first reserves its place in one shared document, with a conditional write.
"""

import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from stack_state.journal import Journal
from stack_state.site import HISTORY_PREFIX, Site
from storage.store import Store
from submission.errors import CapacityError, DiskFullError
from submission.settings.lifetimes import Capacity
from targets.buckets import open_bucket
from targets.engine_watchdog import providers_are_gone
from targets.hosts import host_for

# Nothing shows whether another machine's update is alive, so its reservation lasts longer than any build.
_REMOTE_LIFETIME_SECONDS = 6 * 3600


class CapacityReservation(BaseModel):
    submission_id: str
    developer_uid: str
    # The machine and home of a local stack. It is empty on a cluster, whose endpoints every machine can see.
    machine: str
    time: float
    # True once the update has succeeded.
    confirmed: bool = False


_Reservations = dict[str, CapacityReservation]


class _ReservationsDocument(BaseModel):
    # A conditional write compares content, so without this a document that changed and changed back looks untouched.
    nonce: str = ""
    reservations: _Reservations = {}


def require_free_place(site: Site, capacity: Capacity, developer: str, find_developer: Callable[[str], str]) -> None:
    """Raises if the platform has no place for the submission. It writes nothing."""
    reservations = _parse(_store(site).get(_document_name(site))).reservations
    _require_free_place(site, capacity, developer, find_developer, reservations)


def reserve(site: Site, capacity: Capacity, developer: str, find_developer: Callable[[str], str]) -> None:
    """Takes a place, or raises. `find_developer` gives the developer of a submission that has an endpoint."""

    def add(reservations: _Reservations) -> _Reservations:
        _require_free_place(site, capacity, developer, find_developer, reservations)
        kept = {key: each for key, each in reservations.items() if each.confirmed or _is_counted(each, site)}
        return kept | {_key(site): _reservation(site, developer)}

    if not site.uses_builtin_s3:
        open_bucket(site, site.models_bucket).ensure_bucket()
    _update(site, add)


def confirm(site: Site) -> None:
    """Marks the reservation, if there is one, as that of a running endpoint."""

    def mark_confirmed(reservations: _Reservations) -> _Reservations:
        own = reservations.get(_key(site))
        return reservations | {_key(site): own.model_copy(update={"confirmed": True})} if own else reservations

    _update(site, mark_confirmed)


def register(site: Site, developer: str) -> None:
    """Tells other machines of an endpoint that was deployed before there was a cap."""
    _update(site, lambda found: {_key(site): _reservation(site, developer, confirmed=True)} | found)


def cancel(site: Site) -> None:
    """Gives up the reservation of an update that has failed. An endpoint that was serving keeps its place."""
    _update(site, lambda found: {key: each for key, each in found.items() if key != _key(site) or each.confirmed})


def release(site: Site) -> None:
    # A full disk must not stop a teardown. A reservation that stays on this disk holds no place without its endpoint.
    with suppress(DiskFullError):
        _update(site, lambda found: {key: each for key, each in found.items() if key != _key(site)})


def _require_free_place(
    site: Site, capacity: Capacity, developer: str, find_developer: Callable[[str], str], reservations: _Reservations
) -> None:
    # The endpoints are listed after the document was read, so an update that ends in between is in one of the two.
    live = {each.submission_id: each.developer_uid for each in reservations.values() if _is_counted(each, site)}
    live |= {name: find_developer(name) for name in host_for(site).endpoints.submission_ids(site) if name not in live}
    if problem := capacity.refusal(site.submission_id, developer, live):
        raise CapacityError(problem)


def _is_counted(reservation: CapacityReservation, site: Site) -> bool:
    """Returns whether a reservation takes a place. A confirmed one does only if its endpoint is not visible here."""
    age = time.time() - reservation.time
    if reservation.machine != _machine(site):
        return reservation.confirmed or age < _REMOTE_LIFETIME_SECONDS
    if reservation.confirmed:
        return False
    holder = site.with_stack(reservation.submission_id, site.owner_id)
    return age < host_for(site).updates.MAX_SILENCE_SECONDS or not providers_are_gone(holder, wait_seconds=0)


def _update(site: Site, change: Callable[[_Reservations], _Reservations]) -> None:
    def rewrite(data: bytes | None) -> bytes | None:
        before = _parse(data).reservations
        if (after := change(before)) == before:
            return None
        return _ReservationsDocument(nonce=uuid.uuid4().hex, reservations=after).model_dump_json().encode()

    _store(site).update(_document_name(site), rewrite)


def _parse(data: bytes | None) -> _ReservationsDocument:
    try:
        return _ReservationsDocument.model_validate_json(data or b"")
    except ValidationError:
        return _ReservationsDocument()


def _store(site: Site) -> Store:
    """Returns the store of the reservations. Machines that share a bucket share the cap, on the local target too."""
    return Journal.at(site).store if site.uses_builtin_s3 else open_bucket(site, site.models_bucket, HISTORY_PREFIX)


def _document_name(site: Site) -> str:
    return ".".join(filter(None, ["capacity", site.namespace, "json"]))


def _key(site: Site) -> str:
    return f"{site.submission_id}.{site.owner_id}"


def _machine(site: Site) -> str:
    return f"{socket.gethostname()}:{site.home}" if site.home else ""


def _reservation(site: Site, developer: str, confirmed: bool = False) -> CapacityReservation:
    return CapacityReservation(
        submission_id=site.submission_id,
        developer_uid=developer,
        machine=_machine(site),
        time=time.time(),
        confirmed=confirmed,
    )
