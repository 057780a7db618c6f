"""Choosing a submission's next version. No version is ever used twice, also when many are submitted at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from components.progress import Message
from fleet.core import Fleet, valid_id
from fleet.workspace import Listener, ignore
from submission.errors import RefusedError
from submission.names import submission_id, version_of
from submission.reading import read_submission, to_yaml
from submission.spec import Spec
from submission.stored import restore
from targets import scratch


@contextmanager
def next_version(
    fleet: Fleet, source: str, destination: Path | None, listener: Listener = ignore
) -> Iterator[tuple[str, Path]]:
    """Takes the id, and yields it with its file. `destination` may be a folder; without one the file is temporary."""
    spec = _spec_of_file(fleet, Path(source), listener) if _is_file(source) else last_spec(fleet, valid_id(source))
    if destination and destination.is_file() and not (_is_file(source) and destination.samefile(source)):
        raise RefusedError(f"{destination} exists. Name a new file, or a folder.")
    if destination and not destination.absolute().parent.is_dir():
        raise RefusedError(f"The folder {destination.parent} does not exist.")
    identifier = _take(fleet, spec)
    name = None if spec.model_name == spec.submission_id else spec.model_name
    spec = spec.model_copy(update={"submission_id": identifier, "model_name": name})
    with scratch.folder(fleet.home) as folder:
        file = destination or folder
        file = file / f"{identifier}.yaml" if file.is_dir() else file
        file.write_text(to_yaml(spec), encoding="utf-8")
        yield identifier, file


def _is_file(source: str) -> bool:
    return "." in source or "/" in source or Path(source[:255]).is_file()


def _spec_of_file(fleet: Fleet, path: Path, listener: Listener) -> Spec:
    file = read_submission(path, fleet.platform)
    for note in file.notes:
        listener(Message(kind="note", text=note))
    return file.spec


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


def _take(fleet: Fleet, spec: Spec) -> str:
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
    if given is None or given == submission_id(spec.model_repo, version_of(given)):
        return lambda version: submission_id(spec.model_repo, version)
    stem = given.removesuffix(f"_v{version_of(given)}")
    return lambda version: f"{stem}_v{version}"
