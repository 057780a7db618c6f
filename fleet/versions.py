"""Chooses a submission's next version, the N in `<name>_vN`. None is used twice, even by concurrent calls."""

from collections.abc import Callable
from itertools import count

from fleet.core import Fleet, require_valid_id
from submission.errors import RefusedError
from submission.names import submission_id, version_from_id
from submission.spec import Spec
from submission.stored import restore


def with_new_id(spec: Spec, identifier: str) -> Spec:
    """Returns the spec under a new id. A `model_name` that only repeated the old id follows the new one."""
    name = None if spec.model_name == spec.submission_id else spec.model_name
    return spec.model_copy(update={"submission_id": identifier, "model_name": name})


def last_spec(fleet: Fleet, identifier: str) -> Spec:
    """Returns the spec that was last submitted under the id, from its record or else the journal."""
    state = fleet.state(identifier)
    if state and state.record:
        return state.record.require_known_format().plan.spec
    for event in reversed(fleet.stack_journal(identifier).events()):
        if "spec" in event.data:
            return restore(Spec, event.data["spec"]).model_copy(update={"submission_id": identifier})
    if identifier in fleet.journal.ids():
        raise RefusedError(
            f"The journal no longer holds the settings of {identifier}. Give its file in place of the id."
        )
    raise fleet.unknown_id_error(identifier)


def reserve_version(fleet: Fleet, spec: Spec) -> str:
    """Returns the id of the next free version, which no other caller will get."""
    name_of = _version_namer(spec)
    used = [
        version_from_id(name)
        for name in {*fleet.journal.ids(), *fleet.backend.stacks()}
        if name == name_of(version_from_id(name))
    ]
    first = max(max(used, default=0) + 1, version_from_id(spec.submission_id or ""))
    return next(name for name in map(name_of, count(first)) if fleet.journal.reserve_id(require_valid_id(name)))


def _version_namer(spec: Spec) -> Callable[[int], str]:
    """Returns a function from version to id. The id comes from the repo, unless the submission has its own name."""
    given = spec.submission_id
    if given is None or given == submission_id(spec.model_source, version_from_id(given)):
        return lambda version: submission_id(spec.model_source, version)
    stem = given.removesuffix(f"_v{version_from_id(given)}")
    return lambda version: f"{stem}_v{version}"
