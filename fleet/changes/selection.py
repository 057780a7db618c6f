"""Selects the files that a change adds or edits, and the stacks whose files it removes.

A stack is known by its id and not by its file. So a renamed file tears nothing down, and an edit that changes a file's
id tears the old stack down, once the new one is serving.
"""

import os
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from fleet.changes.git_history import Baseline, GitChanges, last_versions, read_blob
from stack_state.records import path_in_git
from submission.channel import ChannelSpec
from submission.disk import raising_disk_full_error
from submission.errors import RefusedError
from submission.names import submission_id, version_from_id
from submission.parsing.documents import read_text
from submission.reading import SubmissionFile, parse_file, read_file
from submission.spec import Spec
from submission.unexpected_errors import to_slipway_error

SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class SelectedFile:
    path: Path
    content: SubmissionFile | None = None
    error: str = ""
    # The spec that had this id at the commit that changes are counted from.
    earlier: Spec | None = None
    # A channel's file has these in place of `content` and `earlier`.
    channel: ChannelSpec | None = None
    earlier_channel: ChannelSpec | None = None

    @property
    def stack(self) -> str | None:
        """The name of the file's stack, or None if the file cannot be read."""
        return self.content.submission_id if self.content else self.channel.channel if self.channel else None

    @property
    def name(self) -> str:
        return self.stack or display_path(self.path)


@dataclass(frozen=True)
class RemovedSubmission:
    """A submission that a file once held, and that no file holds now."""

    path: Path
    content: SubmissionFile
    # Each file and spec that had the id, the newest first.
    versions: tuple[tuple[Path, Spec], ...] = ()
    # The files that may have replaced it. Its stack is kept until one of them is serving.
    successors: tuple[SelectedFile, ...] = ()


@dataclass(frozen=True)
class RemovedChannel:
    path: Path
    spec: ChannelSpec
    # Each file that had the name.
    paths: tuple[Path, ...] = ()

    def origin_mismatch(self, origin: str | None, deployed: ChannelSpec) -> str | None:
        """Returns the reason why the stack did not come from these files, or None.

        `origin` is the path in git that it was deployed from. If none was recorded, its shares must equal the file's.
        """
        if origin and origin not in map(path_in_git, self.paths):
            return f"it was deployed from {origin}, not from {display_path(self.path)}"
        has_same_shares = deployed.traffic == self.spec.with_spellings(deployed.traffic).traffic
        return None if origin or has_same_shares else "it was deployed with other shares"


@dataclass(frozen=True)
class Selection:
    """The work of one merge, which runs in this order: `files`, `channels`, `removed_channels`, `removed`."""

    # The submissions' files, and any file that cannot be read.
    files: list[SelectedFile]
    removed: list[RemovedSubmission]
    channels: list[SelectedFile] = field(default_factory=list)
    removed_channels: list[RemovedChannel] = field(default_factory=list)


def select_files(paths: list[Path], since: str | Baseline | None, platform_file: Path | None) -> Selection:
    """Reads the files and folders in `paths`. With `since`, it leaves out the files that have not changed since."""
    scope = _Scope([Path(os.path.abspath(path)) for path in paths], platform_file)  # noqa: PTH100 (keeps links)
    files = _mark_duplicate_ids([_read(path) for path in scope.existing_files()])
    missing = {path: last_versions(path) for path in scope.paths if not os.path.lexists(path)}
    old_versions = [version for versions in missing.values() for version in versions]
    chosen = files
    if since:
        history = GitChanges.since(since, scope.paths[0])
        old_versions = history.old_versions
        if history.has_known_start and not history.touches_settings(platform_file):
            # A file with an error is chosen even if unchanged: its id is unknown, or another file has it too.
            chosen = [file for file in files if file.error or history.touches(file.path)]
    misspelt = [_read(path) for path, versions in missing.items() if not versions]
    earlier = [(path, _read_blob(path, blob)) for path, blob in old_versions if scope.includes(path)]
    old = [RemovedSubmission(path, content) for path, content in earlier if isinstance(content, SubmissionFile)]
    old_channels = [RemovedChannel(path, content) for path, content in earlier if isinstance(content, ChannelSpec)]
    oldest_channels = {version.spec.channel: version.spec for version in old_channels}
    channels = [replace(file, earlier_channel=oldest_channels.get(file.name)) for file in chosen if file.channel]
    oldest = {version.content.submission_id: version.content.spec for version in old}
    submissions = [replace(file, earlier=oldest.get(file.name)) for file in chosen if not file.channel]
    removed = _removed_submissions(old, files, submissions)
    return Selection(submissions + misspelt, removed, channels, _removed_channels(old_channels, files))


def display_path(path: Path) -> str:
    """Returns the path relative to the working directory, if it lies under it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@dataclass(frozen=True)
class _Scope:
    paths: list[Path]
    platform_file: Path | None

    def includes(self, path: Path) -> bool:
        """Returns True for a named file, and for a submission file in a named folder, unless it is hidden."""
        if path in self.paths:
            return True
        inside = (path.relative_to(folder).parts for folder in self.paths if path.is_relative_to(folder))
        visible = any(not any(part.startswith(".") for part in parts) for parts in inside)
        is_platform = self.platform_file is not None and os.path.realpath(path) == os.path.realpath(self.platform_file)
        return visible and path.suffix.lower() in SUFFIXES and not is_platform

    def existing_files(self) -> list[Path]:
        found = [each for path in self.paths for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        return [
            path for path in dict.fromkeys(found) if os.path.lexists(path) and not path.is_dir() and self.includes(path)
        ]


def _read(path: Path) -> SelectedFile:
    try:
        found = read_file(Path(display_path(path)))
        return SelectedFile(path, channel=found) if isinstance(found, ChannelSpec) else SelectedFile(path, found)
    except Exception as error:
        text = str(error) if isinstance(error, RefusedError) else f"{display_path(path)}: {to_slipway_error(error)}"
        return SelectedFile(path, error=text)


def _mark_duplicate_ids(files: list[SelectedFile]) -> list[SelectedFile]:
    holders = defaultdict(list)
    for file in files:
        if file.stack:
            holders[file.stack].append(file.path)
    errors = {
        path: f"{' and '.join(map(display_path, paths))} have the same id, {identifier}, so each would undo the other. "
        "Give each a submission_id of its own."
        for identifier, paths in holders.items()
        if len(paths) > 1
        for path in paths
    }
    return [replace(file, error=errors.get(file.path, file.error)) for file in files]


def _removed_submissions(
    old: list[RemovedSubmission], files: list[SelectedFile], changed: list[SelectedFile]
) -> list[RemovedSubmission]:
    """Finds the ids that no file has any more. An unreadable file may still have its id, which is therefore kept."""
    held = {file.content.submission_id for file in files if file.content}
    unreadable = {file.path for file in files if file.stack is None}
    by_id = defaultdict(list)
    for version in old:
        by_id[version.content.submission_id].append(version)
    removed = [
        replace(found[0], versions=tuple((each.path, each.content.spec) for each in found))
        for identifier, found in by_id.items()
        if identifier not in held and not any(each.path in unreadable for each in found)
    ]
    return [replace(each, successors=_successors(each, changed)) for each in removed]


def _removed_channels(old: list[RemovedChannel], files: list[SelectedFile]) -> list[RemovedChannel]:
    held = {file.name for file in files if file.channel}
    held |= {each.spec.channel for each in old for file in files if file.stack is None and file.path == each.path}
    newest = {each.spec.channel: each for each in reversed(old) if each.spec.channel not in held}
    return [
        replace(each, paths=tuple(other.path for other in old if other.spec.channel == name))
        for name, each in newest.items()
    ]


def _successors(removed: RemovedSubmission, changed: list[SelectedFile]) -> tuple[SelectedFile, ...]:
    """Finds the same file under another id, or else another version of the same id or file name."""
    paths = {path for path, _ in removed.versions}
    names = {_without_version(path.stem) for path in paths}

    def continues(file: SelectedFile) -> bool:
        if _without_version(file.path.stem) in names:
            return True
        if file.content:
            return _version_series(file.content) == _version_series(removed.content)
        try:  # it may be the same submission, renamed and broken at once
            return bool(re.search(rf"\b{re.escape(_version_series(removed.content))}(\b|_v)", read_text(file.path)))
        except Exception:
            return False

    return tuple(file for file in changed if file.path in paths) or tuple(filter(continues, changed))


def _version_series(file: SubmissionFile) -> str:
    """Returns what all versions of a submission share: the repo if the id derives from it, or else the id's stem."""
    identifier, repo = file.submission_id, file.spec.model_source
    return repo if identifier == submission_id(repo, version_from_id(identifier)) else _without_version(identifier)


def _without_version(name: str) -> str:
    return re.sub(r"[-_.]v\d+$", "", name)


def _read_blob(path: Path, blob: str) -> SubmissionFile | ChannelSpec | None:
    """Parses an old version of a file. Returns None for an invalid one, which was never deployed."""
    with raising_disk_full_error(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile() as copy:
        copy.write(read_blob(path, blob))
        copy.flush()
        try:
            return parse_file(read_text(Path(copy.name)), path)
        except Exception:
            return None
