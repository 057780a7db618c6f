"""Builds an artifact: reuses a finished one if possible, or else reads the checkpoint and writes the missing shards."""

import re
import threading
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

from xxhash import xxh3_128

from quantize.adapters.source import AdapterSource, open_model
from quantize.artifact.destination import BuildIdentity, Destination
from quantize.artifact.layout import Layout, Shard, plan_layout
from quantize.artifact.shard_writer import ShardWriter, WrittenFile, worst_of
from quantize.artifact.unmerged import UnmergedAdapter, merge_reason, peft_config
from quantize.checkpoint import Checkpoint, read_checkpoint
from quantize.formats.tensor_reader import TensorReader
from quantize.progress import Progress, size_text, time_text
from quantize.thread_pool import run_jobs
from storage.manifest import FileRecord, Manifest
from storage.source import Source
from storage.store import S3Access, open_store
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.plan import BUILDER_VERSION
from submission.sources import ADAPTER_CONFIG, ADAPTER_SAFETENSORS, is_folder, split_subfolder
from submission.spec import Profile, Role

# Each thread buffers two parts of a multipart upload, so this bounds memory.
_MAX_THREADS = 32
# A shard counts as oversized above this multiple of the median size.
_OVERSIZED_RATIO = 1.5
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class BuildResult:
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
    unmerged: bool = False,
) -> BuildResult:
    """Builds `source`, a repo id or an absolute folder, into `dest`, an S3 prefix or a folder.

    Reward models are never quantized. An adapter is merged into `base`, or else into the model that it names.
    With `unmerged`, the artifact is the adapter alone, and has no profile.
    If `merge_version` is given, the build is refused unless the checkpoint turns out to need that version.
    """
    progress, stop = progress or Progress(), threading.Event()
    _require_distinct(dest, source, base)
    open_source = partial(open_model, source, revision, token, base, base_revision, stop, role=role)
    profile = "none" if unmerged else profile
    identify = partial(
        BuildIdentity, profile=profile, role=role, subfolder=split_subfolder(source)[1], unmerged=unmerged
    )
    # With pinned commits, a finished artifact, here or in another stack, can be reused without contacting the Hub.
    # A folder's digest counts as a commit only for a stack's build, which must not depend on the folder staying.
    pins = [(source, revision), *([(base, base_revision)] if base else [])]
    if all(_COMMIT.fullmatch(at) and (copy_siblings or not is_folder(name)) for name, at in pins):
        opened, identity = None, identify(revision, **_base_identity(base, base_revision))
    else:
        opened = open_source()
        identity = identify(opened.commit, **_opened_base_identity(opened))
    store, copy_siblings = open_store(dest, access), copy_siblings and dest.startswith("s3://")
    if result := _reuse(Destination(store, replace(identity, merge_version=merge_version)), copy_siblings, progress):
        return result
    opened = opened or open_source()
    _require_distinct(dest, opened.base_repo if isinstance(opened, AdapterSource) else None)
    profile = "none" if role == "reward" else profile
    checkpoint = read_checkpoint(opened, role, compare_in_full=True, to_quantize=profile != "none")
    if merge_version not in (None, checkpoint.merge_version):
        raise RefusedError(
            f"The plan is for merge version {merge_version}, but this Slipway builds {opened.label} with version "
            f"{checkpoint.merge_version}. Use the same release for the command and for the build image."
        )
    identity = identify(opened.commit, merge_version=checkpoint.merge_version, **_opened_base_identity(opened))
    destination = Destination(store, identity)
    try:
        # An earlier release's artifact can be judged only now that the merge version is known.
        reused = _reuse(destination, copy_siblings and merge_version is None, progress)
        if unmerged and not reused:
            return _build_adapter(opened, checkpoint, destination, progress)
        return reused or _build(opened, plan_layout(checkpoint, profile), destination, progress, stop)
    except DiskFullError:
        destination.discard()
        raise


def _require_distinct(dest: str, *sources: str | None) -> None:
    if any(source and is_folder(source) and Path(source).resolve() == Path(dest).resolve() for source in sources):
        raise RefusedError(f"{dest} is the source itself. Choose another destination.")


def _opened_base_identity(source: Source) -> dict[str, Any]:
    return _base_identity(source.base_repo, source.base.commit) if isinstance(source, AdapterSource) else {}


def _base_identity(base: str | None, commit: str) -> dict[str, Any]:
    return {"base_commit": commit, "base_subfolder": split_subfolder(base)[1]} if base else {}


def _reuse(destination: Destination, copy_siblings: bool, progress: Progress) -> BuildResult | None:
    if destination.manifest and destination.finished:
        destination.clear_work_folder()
        progress.start(destination.manifest.size)
        progress.finish(f"already finished: {_summary(destination.manifest)}")
        return BuildResult(destination.manifest, "already finished")
    if copy_siblings:
        from quantize.artifact.siblings import copy_sibling

        if copied := copy_sibling(destination, progress):
            uri, manifest = copied
            progress.finish(f"copied from a sibling, {uri}: {_summary(manifest)} in {time_text(progress.seconds)}")
            return BuildResult(manifest, "copied")
    return None


def _build(
    source: Source, layout: Layout, destination: Destination, progress: Progress, stop: threading.Event
) -> BuildResult:
    kept = destination.begin([*(shard.name for shard in layout.shards), *layout.files], layout.outline)
    written = {s.name: kept[s.name] for s in layout.shards if s.name in kept and kept[s.name].record.size == s.size}
    missing, resumed = [shard for shard in layout.shards if shard.name not in written], len(written)
    total = layout.source_bytes
    progress.start(total, total - sum(shard.source_bytes for shard in missing))
    written |= _write_shards(source, destination, missing, progress, stop)
    for name, data in layout.files.items():
        destination.store.put(name, data)
        written[name] = WrittenFile(record=FileRecord.from_bytes(data))
    source.require_unchanged()
    manifest = Manifest(
        **asdict(destination.identity),
        builder_version=BUILDER_VERSION,
        worst_error=worst_of([file.worst_error for file in written.values()]),
        files={name: written[name].record for name in sorted(written)},
    )
    destination.finish(manifest)
    how = f"resumed with {resumed} of {len(layout.shards)} shards kept" if resumed else "built"
    progress.finish(f"{how}: {_summary(manifest)} from {size_text(total)} in {time_text(progress.seconds)}")
    return BuildResult(manifest, "resumed" if resumed else "built")


def _build_adapter(source: Source, checkpoint: Checkpoint, destination: Destination, progress: Progress) -> BuildResult:
    if not isinstance(source, AdapterSource) or checkpoint.config.role != "model":
        raise RefusedError(f"{source.label} is not a chat model's LoRA, so it has no unmerged form.")
    if reason := merge_reason(source, checkpoint):
        raise RefusedError(f"{source.label} must be merged into its base: {reason}.")
    adapter, checksum = UnmergedAdapter.from_checkpoint(checkpoint), xxh3_128()
    destination.begin([ADAPTER_CONFIG, ADAPTER_SAFETENSORS])
    progress.start(adapter.size)
    with destination.store.open_write(ADAPTER_SAFETENSORS, adapter.size) as write:
        for block in adapter.blocks(source):
            write(block)
            checksum.update(block)
            progress.advance(len(block))
        source.require_unchanged()
    destination.store.put(ADAPTER_CONFIG, config := peft_config(adapter.rank, adapter.layers))
    weights = FileRecord(size=adapter.size, xxh128=checksum.hexdigest())
    files = {ADAPTER_CONFIG: FileRecord.from_bytes(config), ADAPTER_SAFETENSORS: weights}
    manifest = Manifest(**asdict(destination.identity), builder_version=BUILDER_VERSION, files=files)
    destination.finish(manifest)
    progress.finish(f"built: {_summary(manifest)} in {time_text(progress.seconds)}")
    return BuildResult(manifest, "built")


def _write_shards(
    source: Source, destination: Destination, shards: list[Shard], progress: Progress, stop: threading.Event
) -> dict[str, WrittenFile]:
    """Writes the shards in parallel. Each thread makes whole shards, so the threads never wait for each other."""
    threads = min(source.max_readers, len(shards), _MAX_THREADS)
    # Oversized shards go first, so that the threads end together. The others keep the order that an engine loads.
    cutoff = _OVERSIZED_RATIO * median([shard.source_bytes for shard in shards] or [0])
    # The threads share this iterator, from which each `next` is atomic.
    waiting = iter(sorted(shards, key=lambda shard: -max(shard.source_bytes, cutoff)) if threads > 1 else shards)
    written: dict[str, WrittenFile] = {}

    def advance(size: int) -> None:
        if stop.is_set():
            raise SlipwayError("The build was stopped.")
        progress.advance(size)

    def work() -> None:
        with TensorReader(source) as reader, TensorReader(source) as adapter_reader:
            for shard in waiting:
                with destination.store.open_write(shard.name, shard.size) as write:
                    written[shard.name] = ShardWriter(reader, adapter_reader, write, advance).write(shard)
                    source.require_unchanged()
                destination.write_receipt(shard.name, written[shard.name])

    run_jobs([work] * threads, threads, progress, stop)
    return written


def _summary(manifest: Manifest) -> str:
    kept = "unquantized weights" if manifest.profile == "none" or manifest.role == "reward" else "weights, as stored"
    kind = "an unmerged adapter" if manifest.unmerged else manifest.profile if manifest.worst_error else kept
    return f"{size_text(manifest.size)} of {kind}"
