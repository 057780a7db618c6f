"""A build from end to end."""

import re
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from quantize.checkpoint import read_checkpoint
from quantize.destination import Destination, Identity
from quantize.layout import Shard, lay_out
from quantize.progress import Progress, size_text, time_text
from quantize.reading import TensorReader
from quantize.shards import ShardWriter, Written, worst
from quantize.workers import run_all
from storage.manifest import FileRecord, Manifest
from storage.source import Source, open_source
from storage.store import S3Access, open_store
from submission.errors import RefusedError, SlipwayError
from submission.sources import is_folder
from submission.spec import Profile, Role

# Each holds two parts of an upload, so this bounds memory.
_MOST_LANES = 32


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
) -> Result:
    """`source` is a repo id or an absolute folder; `dest` an S3 prefix or a folder. Rewards are never quantized."""
    progress, stop = progress or Progress(), threading.Event()
    if is_folder(source) and Path(source).resolve() == Path(dest).resolve():
        raise RefusedError(f"{dest} is the source itself. Choose another destination.")
    # With the commit in hand, a finished artifact or a sibling needs no Hub at all.
    pinned = not is_folder(source) and re.fullmatch(r"[0-9a-f]{40}", revision)
    opened = None if pinned else open_source(source, revision, token, stop)
    identity = Identity(opened.commit if opened else revision, profile, role)
    destination = Destination(open_store(dest, access), identity)
    if destination.manifest and destination.finished:
        destination.tidy()
        progress.start(destination.manifest.size)
        progress.finish(f"already finished: {_contents(destination.manifest)}")
        return Result(destination.manifest, "already finished")
    if copy_siblings and dest.startswith("s3://"):
        from quantize.siblings import copy_sibling

        if copied := copy_sibling(destination, progress):
            progress.finish(
                f"copied from a sibling, {copied[0]}: {_contents(copied[1])} in {time_text(progress.seconds)}"
            )
            return Result(copied[1], "copied")
        destination = Destination(destination.store, identity)
    return _build(opened or open_source(source, revision, token, stop), destination, progress, stop)


def _build(source: Source, destination: Destination, progress: Progress, stop: threading.Event) -> Result:
    identity = destination.identity
    checkpoint = read_checkpoint(source, identity.role, thorough=True)
    layout = lay_out(checkpoint, "none" if identity.role == "reward" else identity.profile)
    kept = destination.begin(layout.names)
    written = {s.name: kept[s.name] for s in layout.shards if s.name in kept and kept[s.name].record.size == s.size}
    left, resumed = [shard for shard in layout.shards if shard.name not in written], len(written)
    progress.start(layout.source_bytes, layout.source_bytes - sum(shard.source_bytes for shard in left))
    written |= _write_shards(source, destination, left, progress, stop)
    for name, data in layout.files.items():
        destination.store.put(name, data)
        written[name] = Written(record=FileRecord.of(data))
    source.confirm()
    manifest = Manifest(
        commit=identity.commit,
        profile=identity.profile,
        role=identity.role,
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
    # The largest first, so that all lanes end together; a single lane just reads on.
    waiting = deque(sorted(shards, key=lambda shard: -shard.source_bytes) if lanes > 1 else shards)
    written: dict[str, Written] = {}

    def advance(size: int) -> None:
        if stop.is_set():
            raise SlipwayError("The build was stopped.")
        progress.advance(size)

    def lane() -> None:
        with TensorReader(source) as reader:
            while shard := _next(waiting):
                with destination.store.writing(shard.name, shard.size) as write:
                    written[shard.name] = ShardWriter(source.label, reader, write, advance).write(shard)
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
    kind = manifest.profile if manifest.worst_error else "unquantized weights"
    return f"{size_text(manifest.size)} of {kind}"
