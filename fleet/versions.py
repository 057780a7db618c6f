"""Choosing a submission's next version. No version is ever used twice, also when many are submitted at once."""

from collections.abc import Callable
from itertools import count

from fleet.core import Fleet, valid_id
from submission.errors import RefusedError
from submission.names import submission_id, version_of
from submission.spec import Spec
from submission.stored import restore


def as_version(spec: Spec, identifier: str) -> Spec:
    """The spec under its new id. A `model_name` that only repeated the old id follows the new one."""
    name = None if spec.model_name == spec.submission_id else spec.model_name
    return spec.model_copy(update={"submission_id": identifier, "model_name": name})


def last_spec(fleet: Fleet, identifier: str) -> Spec:
    state = fleet.state(identifier)
    if state and state.record:
        return state.record.must_be_understood().plan.spec
    for event in reversed(fleet.site(identifier).journal().events(identifier)):
        if "spec" in event.data:
            return restore(Spec, event.data["spec"]).model_copy(update={"submission_id": identifier})
    if identifier in fleet.journal.ids():
        raise RefusedError(
            f"The journal no longer holds the settings of {identifier}. Give its file in place of the id."
        )
    raise fleet.unknown(identifier)


def take_version(fleet: Fleet, spec: Spec) -> str:
    """Returns the id of the next free version, which no other caller will get."""
    name_of = _series(spec)
    used = [
        version_of(name)
        for name in {*fleet.journal.ids(), *fleet.backend.stacks()}
        if name == name_of(version_of(name))
    ]
    first = max(max(used, default=0) + 1, version_of(spec.submission_id or ""))
    return next(name for name in map(name_of, count(first)) if fleet.journal.take(valid_id(name)))


def _series(spec: Spec) -> Callable[[int], str]:
    """The id of each version: made from the repo, unless the submission has a name of its own."""
    given = spec.submission_id
    if given is None or given == submission_id(spec.model_source, version_of(given)):
        return lambda version: submission_id(spec.model_source, version)
    stem = given.removesuffix(f"_v{version_of(given)}")
    return lambda version: f"{stem}_v{version}"
