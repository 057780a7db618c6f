"""Which submission files a change concerns: those that it adds or edits, and those whose stacks it leaves behind.

A stack is known by its id and not by its file. So a renamed file tears nothing down, and an edit that changes a file's
id tears the old stack down, once the new one has passed its check.
"""

import os
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from components.record import path_in_git
from fleet.history import Baseline, History, last_versions, read_blob
from submission.channel import ChannelSpec
from submission.disk import writing_to
from submission.errors import RefusedError
from submission.names import submission_id, version_of
from submission.parsing.documents import read_text
from submission.reading import SubmissionFile, parse_file, read_file
from submission.spec import Spec
from submission.unexpected_errors import as_error

SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class File:
    path: Path
    content: SubmissionFile | None = None
    error: str = ""
    # What had this id at the commit that changes are counted from.
    earlier: Spec | None = None
    # A channel's file has these in place of `content` and `earlier`.
    channel: ChannelSpec | None = None
    earlier_channel: ChannelSpec | None = None

    @property
    def stack(self) -> str | None:
        """None if the file cannot be read."""
        return self.content.submission_id if self.content else self.channel.channel if self.channel else None

    @property
    def name(self) -> str:
        return self.stack or shown(self.path)


@dataclass(frozen=True)
class Removed:
    """A submission that a file once held, and that no file holds now."""

    path: Path
    content: SubmissionFile
    # Each file and spec that had the id, the newest first.
    versions: tuple[tuple[Path, Spec], ...] = ()
    # The files that may have taken its place. It stays until one of them is serving.
    successors: tuple[File, ...] = ()


@dataclass(frozen=True)
class RemovedChannel:
    path: Path
    spec: ChannelSpec
    # Each file that had the name.
    paths: tuple[Path, ...] = ()

    def why_not_of(self, origin: str | None, deployed: ChannelSpec) -> str | None:
        """None if the stack came from one of these files. One that knows of no file is judged by its shares."""
        if origin and origin not in map(path_in_git, self.paths):
            return f"it was deployed from {origin}, not from {shown(self.path)}"
        has_same_shares = deployed.traffic == self.spec.respelled(deployed.traffic).traffic
        return None if origin or has_same_shares else "it was deployed with other shares"


@dataclass(frozen=True)
class Selection:
    """A merge takes them in this order: `files`, `channels`, `removed_channels`, `removed`."""

    # Of submissions, and those that cannot be read.
    files: list[File]
    removed: list[Removed]
    channels: list[File] = field(default_factory=list)
    removed_channels: list[RemovedChannel] = field(default_factory=list)


def select(paths: list[Path], since: str | Baseline | None, platform_file: Path | None) -> Selection:
    """`paths` are files and folders. With `since`, files that no commit from there on has touched are left out."""
    scope = _Scope([Path(os.path.abspath(path)) for path in paths], platform_file)  # noqa: PTH100 (keeps links)
    files = _with_clashes([_read(path) for path in scope.present()])
    missing = {path: last_versions(path) for path in scope.paths if not os.path.lexists(path)}
    old_versions = [version for versions in missing.values() for version in versions]
    chosen = files
    if since:
        history = History.since(since, scope.paths[0])
        old_versions = history.old_versions
        if history.has_known_start and not history.touches_settings(platform_file):
            # A file in error counts though it did not change: its id is wanted by another, or is not known.
            chosen = [file for file in files if file.error or history.touches(file.path)]
    misspelt = [_read(path) for path, versions in missing.items() if not versions]
    earlier = [(path, _read_blob(path, blob)) for path, blob in old_versions if scope.holds(path)]
    old = [Removed(path, was) for path, was in earlier if isinstance(was, SubmissionFile)]
    old_channels = [RemovedChannel(path, was) for path, was in earlier if isinstance(was, ChannelSpec)]
    first = {version.spec.channel: version.spec for version in old_channels}
    channels = [replace(file, earlier_channel=first.get(file.name)) for file in chosen if file.channel]
    chosen = [file for file in chosen if not file.channel]
    oldest = {version.content.submission_id: version.content.spec for version in old}
    chosen = [
        replace(file, earlier=oldest.get(file.content.submission_id)) if file.content else file for file in chosen
    ]
    return Selection(chosen + misspelt, _abandoned(old, files, chosen), channels, _closed(old_channels, files))


def shown(path: Path) -> str:
    """Relative to the working directory where it lies under it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@dataclass(frozen=True)
class _Scope:
    paths: list[Path]
    platform_file: Path | None

    def holds(self, path: Path) -> bool:
        """In a folder, hidden files, the platform file and files of other kinds are not submissions."""
        if path in self.paths:
            return True
        inside = (path.relative_to(folder).parts for folder in self.paths if path.is_relative_to(folder))
        visible = any(not any(part.startswith(".") for part in parts) for parts in inside)
        is_platform = self.platform_file is not None and os.path.realpath(path) == os.path.realpath(self.platform_file)
        return visible and path.suffix.lower() in SUFFIXES and not is_platform

    def present(self) -> list[Path]:
        found = [each for path in self.paths for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        return [
            path for path in dict.fromkeys(found) if os.path.lexists(path) and not path.is_dir() and self.holds(path)
        ]


def _read(path: Path) -> File:
    try:
        found = read_file(Path(shown(path)))
        return File(path, channel=found) if isinstance(found, ChannelSpec) else File(path, found)
    except Exception as error:
        return File(path, error=str(error) if isinstance(error, RefusedError) else f"{shown(path)}: {as_error(error)}")


def _with_clashes(files: list[File]) -> list[File]:
    holders = defaultdict(list)
    for file in files:
        if file.stack:
            holders[file.stack].append(file.path)
    errors = {
        path: f"{' and '.join(map(shown, paths))} have the same id, {identifier}, so each would undo the other. "
        "Give each a submission_id of its own."
        for identifier, paths in holders.items()
        if len(paths) > 1
        for path in paths
    }
    return [replace(file, error=errors.get(file.path, file.error)) for file in files]


def _abandoned(old: list[Removed], files: list[File], changed: list[File]) -> list[Removed]:
    """A file that cannot be read may still mean the id that it had."""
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


def _closed(old: list[RemovedChannel], files: list[File]) -> list[RemovedChannel]:
    held = {file.name for file in files if file.channel}
    held |= {each.spec.channel for each in old for file in files if file.stack is None and file.path == each.path}
    newest = {each.spec.channel: each for each in reversed(old) if each.spec.channel not in held}
    return [
        replace(each, paths=tuple(other.path for other in old if other.spec.channel == name))
        for name, each in newest.items()
    ]


def _successors(removed: Removed, changed: list[File]) -> tuple[File, ...]:
    """The file itself under another id; failing that, another version of the same id or of the same file name."""
    paths = {path for path, _ in removed.versions}
    names = {_series(path.stem) for path in paths}

    def continues(file: File) -> bool:
        if _series(file.path.stem) in names:
            return True
        if file.content:
            return _series_of(file.content) == _series_of(removed.content)
        try:  # it may be the same submission, renamed and broken at once
            return bool(re.search(rf"\b{re.escape(_series_of(removed.content))}(\b|_v)", read_text(file.path)))
        except Exception:
            return False

    return tuple(file for file in changed if file.path in paths) or tuple(filter(continues, changed))


def _series_of(file: SubmissionFile) -> str:
    """What all of a submission's versions have in common: the repo, unless it has a name of its own."""
    identifier, repo = file.submission_id, file.spec.model_source
    return repo if identifier == submission_id(repo, version_of(identifier)) else _series(identifier)


def _series(name: str) -> str:
    return re.sub(r"[-_.]v\d+$", "", name)


def _read_blob(path: Path, blob: str) -> SubmissionFile | ChannelSpec | None:
    """None for a version that was not valid, and so was never deployed."""
    with writing_to(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile() as copy:
        copy.write(read_blob(path, blob))
        copy.flush()
        try:
            return parse_file(read_text(Path(copy.name)), path)
        except Exception:
            return None
