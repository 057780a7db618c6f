"""A build from end to end."""

import re
import threading
from collections import deque
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

from quantize.adapters.source import Merged, open_model
from quantize.checkpoint import read_checkpoint
from quantize.destination import Destination, Identity
from quantize.layout import Layout, Shard, lay_out
from quantize.progress import Progress, size_text, time_text
from quantize.reading import TensorReader
from quantize.shards import ShardWriter, Written, worst
from quantize.workers import run_all
from storage.manifest import FileRecord, Manifest
from storage.source import Source
from storage.store import S3Access, open_store
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.plan import BUILDER_VERSION
from submission.sources import is_folder, split_subfolder
from submission.spec import Profile, Role

# Each holds two parts of an upload, so this bounds memory.
_MOST_LANES = 32
_OVERSIZED = 1.5


@dataclass(frozen=True)
class Result:
    manifest: Manifest
    how: Literal["built", "resumed", "copied", "already finished"]


def build(
    source: str,
    dest: str,
    profile: Profile = "w8a16",
    *,
    revision: str = "main",
    role: Role = "model",
    token: str | None = None,
    access: S3Access | None = None,
    copy_siblings: bool = False,
    progress: Progress | None = None,
    base: str | None = None,
    base_revision: str = "main",
    merge_version: int | None = None,
) -> Result:
    """`source` is a repo id or an absolute folder; `dest` an S3 prefix or a folder. Rewards are never quantized.

    An adapter is merged into `base`, or else into the model that it names. `merge_version` is what preflight found.
    """
    progress, stop = progress or Progress(), threading.Event()
    _check_apart(dest, source, base)
    open_it = partial(open_model, source, revision, token, base, base_revision, stop, role=role)
    identify = partial(Identity, profile=profile, role=role, subfolder=split_subfolder(source)[1])
    # With the commits in hand, a finished artifact or a sibling needs no Hub at all.
    if _is_pinned(source, revision) and (base is None or _is_pinned(base, base_revision)):
        opened, identity = None, identify(revision, **_base_identity(base, base_revision))
    else:
        opened = open_it()
        identity = identify(opened.commit, **_base_identity(*_base_of(opened)))
    store, copy_siblings = open_store(dest, access), copy_siblings and dest.startswith("s3://")
    if result := _reuse(Destination(store, replace(identity, merge_version=merge_version)), copy_siblings, progress):
        return result
    opened = opened or open_it()
    _check_apart(dest, _base_of(opened)[0])
    profile = "none" if role == "reward" else profile
    checkpoint = read_checkpoint(opened, role, thorough=True, to_quantize=profile != "none")
    if merge_version not in (None, checkpoint.merge_version):
        raise RefusedError(
            f"The plan is for merge version {merge_version}, but this Slipway builds {opened.label} with version "
            f"{checkpoint.merge_version}. Use the same release for the command and for the build image."
        )
    identity = identify(opened.commit, merge_version=checkpoint.merge_version, **_base_identity(*_base_of(opened)))
    destination = Destination(store, identity)
    try:
        # What an earlier release built can be judged only now.
        reused = _reuse(destination, copy_siblings and merge_version is None, progress)
        return reused or _build(opened, lay_out(checkpoint, profile), destination, progress, stop)
    except DiskFullError:
        destination.discard()
        raise


def _check_apart(dest: str, *sources: str | None) -> None:
    if any(source and is_folder(source) and Path(source).resolve() == Path(dest).resolve() for source in sources):
        raise RefusedError(f"{dest} is the source itself. Choose another destination.")


def _is_pinned(source: str, revision: str) -> bool:
    return not is_folder(source) and bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def _base_of(source: Source) -> tuple[str | None, str]:
    return (source.base_repo, source.base.commit) if isinstance(source, Merged) else (None, "")


def _base_identity(base: str | None, commit: str) -> dict[str, Any]:
    return {"base_commit": commit, "base_subfolder": split_subfolder(base)[1]} if base else {}


def _reuse(destination: Destination, copy_siblings: bool, progress: Progress) -> Result | None:
    if destination.manifest and destination.finished:
        destination.tidy()
        progress.start(destination.manifest.size)
        progress.finish(f"already finished: {_contents(destination.manifest)}")
        return Result(destination.manifest, "already finished")
    if copy_siblings:
        from quantize.siblings import copy_sibling

        if copied := copy_sibling(destination, progress):
            progress.finish(
                f"copied from a sibling, {copied[0]}: {_contents(copied[1])} in {time_text(progress.seconds)}"
            )
            return Result(copied[1], "copied")
    return None


def _build(
    source: Source, layout: Layout, destination: Destination, progress: Progress, stop: threading.Event
) -> Result:
    kept = destination.begin(layout.names, layout.outline)
    written = {s.name: kept[s.name] for s in layout.shards if s.name in kept and kept[s.name].record.size == s.size}
    left, resumed = [shard for shard in layout.shards if shard.name not in written], len(written)
    progress.start(layout.source_bytes, layout.source_bytes - sum(shard.source_bytes for shard in left))
    written |= _write_shards(source, destination, left, progress, stop)
    for name, data in layout.files.items():
        destination.store.put(name, data)
        written[name] = Written(record=FileRecord.of(data))
    source.confirm()
    manifest = Manifest(
        **asdict(destination.identity),
        builder_version=BUILDER_VERSION,
        worst_error=worst([file.worst_error for file in written.values()]),
        files={name: written[name].record for name in sorted(written)},
    )
    destination.finish(manifest)
    how = f"resumed with {resumed} of {len(layout.shards)} shards kept" if resumed else "built"
    progress.finish(
        f"{how}: {_contents(manifest)} from {size_text(layout.source_bytes)} in {time_text(progress.seconds)}"
    )
    return Result(manifest, "resumed" if resumed else "built")


def _write_shards(
    source: Source, destination: Destination, shards: list[Shard], progress: Progress, stop: threading.Event
) -> dict[str, Written]:
    """Each lane makes one whole shard after another, so lanes share nothing and never wait for each other."""
    lanes = min(source.streams, len(shards), _MOST_LANES)
    # The oversized first, so that all lanes end together. The others keep their order, as a predictor loads them.
    usual = _OVERSIZED * median([shard.source_bytes for shard in shards] or [0])
    waiting = deque(sorted(shards, key=lambda shard: -max(shard.source_bytes, usual)) if lanes > 1 else shards)
    written: dict[str, Written] = {}

    def advance(size: int) -> None:
        if stop.is_set():
            raise SlipwayError("The build was stopped.")
        progress.advance(size)

    def lane() -> None:
        with TensorReader(source) as reader, TensorReader(source) as aside:
            while shard := _next(waiting):
                with destination.store.writing(shard.name, shard.size) as write:
                    written[shard.name] = ShardWriter(source.label, reader, write, advance, aside).write(shard)
                    source.confirm()
                destination.record(shard.name, written[shard.name])

    run_all([lane] * lanes, lanes, progress, stop)
    return written


def _next(waiting: deque[Shard]) -> Shard | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _contents(manifest: Manifest) -> str:
    kept = "unquantized weights" if manifest.profile == "none" or manifest.role == "reward" else "weights, as stored"
    kind = manifest.profile if manifest.worst_error else kept
    return f"{size_text(manifest.size)} of {kind}"
