"""Submits a model as a new version. This is the call that a platform's backend makes."""

import hashlib
import os
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock

from components.progress import Message
from fleet.automation.workspace import Listener, ignore_progress
from fleet.core import Deployed, Fleet, require_valid_id
from fleet.update import deploy_file
from fleet.versions import last_spec, reserve_version, with_new_id
from stack_state.journal import IdempotentRequest
from stack_state.records import with_portable_paths
from stack_state.status import DEPLOYED_STATES
from submission.disk import write_atomically
from submission.errors import IdempotencyError, RefusedError, refuse_if_any
from submission.reading import read_submission, to_yaml
from submission.spec import Spec
from submission.unexpected_errors import to_slipway_error
from targets import scratch

_MAX_KEY_LENGTH = 255


def submit(
    fleet: Fleet,
    source: Spec | str | os.PathLike[str],
    listener: Listener = ignore_progress,
    *,
    idempotency_key: str | None = None,
    keep_failed: bool = False,
    write: Path | None = None,
) -> Deployed:
    """Deploys a spec, a file or an earlier submission's id as the next free version.

    A call that repeats an `idempotency_key` starts no second endpoint. It returns the first call's submission, after
    waiting for it or, if that failed, deploying it again under the same id. `write` is a file or a folder in which to
    save the new version's file. An error has the `submission_id`, once one was chosen.
    """
    if idempotency_key is not None and not 0 < len(idempotency_key.strip()) <= _MAX_KEY_LENGTH:
        raise RefusedError(f"An idempotency key has 1 to {_MAX_KEY_LENGTH} characters.")
    spec, request = _read(fleet, source, listener)
    # Repeats on this machine take turns, so that none reserves a version that it will not use.
    with FileLock(fleet.home.lock("idempotency")) if idempotency_key else nullcontext():
        known = fleet.journal.find_request(fleet.backend_fingerprint, idempotency_key) if idempotency_key else None
        if known is None:
            if write:
                _check_destination(write, source)
            new = IdempotentRequest(submission_id=reserve_version(fleet, spec), request=request)
            known = (
                fleet.journal.add_request(fleet.backend_fingerprint, idempotency_key, new) if idempotency_key else new
            )
    identifier = known.submission_id
    try:
        if known.request != request:
            raise IdempotencyError(
                f"The idempotency key was used for {identifier}, which has other settings. Give this one a new key."
            )
        return _deploy(fleet, with_new_id(spec, identifier), identifier, listener, keep_failed, write)
    except Exception as cause:
        error = to_slipway_error(cause)
        error.submission_id = identifier
        raise error from None


def _read(fleet: Fleet, source: Spec | str | os.PathLike[str], listener: Listener) -> tuple[Spec, str]:
    """Returns the spec, and a digest by which a repeated request is recognized."""
    if isinstance(source, Spec):
        refuse_if_any(source.model_repo, fleet.platform.problems_with(source))
        spec = source
    elif _is_file(source):
        file = read_submission(Path(source), fleet.platform)
        for note in file.notes:
            listener(Message(kind="note", text=note))
        spec = file.spec
    else:
        identifier = require_valid_id(fleet.find_id(str(source)))
        return last_spec(fleet, identifier), _digest(identifier)
    return spec, _digest(with_portable_paths(spec).model_dump_json(exclude_defaults=True))


def _is_file(source: str | os.PathLike[str]) -> bool:
    """Tells a path from an id. The name is cut to 255 characters, since `is_file` raises for a longer one."""
    return not isinstance(source, str) or "." in source or "/" in source or Path(source[:255]).is_file()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _check_destination(destination: Path, source: Spec | str | os.PathLike[str]) -> None:
    if destination.is_file() and (isinstance(source, Spec) or not (_is_file(source) and destination.samefile(source))):
        raise RefusedError(f"{destination} exists. Name a new file, or a folder.")
    if not destination.absolute().parent.is_dir():
        raise RefusedError(f"The folder {destination.parent} does not exist.")


def _deploy(
    fleet: Fleet, spec: Spec, identifier: str, listener: Listener, keep_failed: bool, write: Path | None
) -> Deployed:
    with fleet.locked_workspace(identifier, listener) as workspace, scratch.folder(fleet.home) as folder:
        events = fleet.stack_journal(identifier).status_events()
        state = workspace.state() if events else None
        if state and state.record:
            listener(Message(kind="note", text=f"This was already submitted, as {identifier}."))
            return Deployed(state.record, state.outputs)
        if any(event.name in DEPLOYED_STATES for event in events):
            raise IdempotencyError(
                f"The idempotency key was used for {identifier}, which has since been torn down. "
                "Submit it again with a new key."
            )
        file = write or folder
        file = file / f"{identifier}.yaml" if file.is_dir() else file
        write_atomically(file, to_yaml(spec).encode())
        listener(Message(kind="note", text=f"Submitting as {identifier}" + (f", saved in {file}" if write else "")))
        return deploy_file(fleet, workspace, file, keep_failed=keep_failed)
