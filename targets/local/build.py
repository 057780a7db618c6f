"""Runs the quantizer as a child process."""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from stack_state.journal import stack_journal
from stack_state.site import Site
from submission.disk import disk_full_error, is_full, mentions_no_space, raising_disk_full_error
from submission.errors import DiskFullError, RefusedError, SlipwayError
from targets import processes
from targets.buckets import s3_environment
from targets.builds import parse_progress
from targets.engine_watchdog import kill_if_engine_dies
from targets.reporter import Reporter

_PROGRESS_PREFIX = "progress: "
# MinIO frees the parts that it was receiving when its disk fills, so this much can be free again by the time we look.
_PARTS_IN_FLIGHT_BYTES = 2**29


def builds_tag(site: Site) -> Path:
    return site.folder / "builds"


def shared_build_name(digest: str) -> str:
    return f"{digest}-shared"


def stop_shared_builds(site: Site, digest: str) -> None:
    """Ends what any stack's killed update has left running for a shared artifact. The caller holds its lock."""
    for log in site.local_home.stacks.glob(f"*/builds/{shared_build_name(digest)}.log"):
        processes.stop(log.with_suffix(""), grace=0)


def run(site: Site, name: str, arguments: list[str], token: str | None, reporter: Reporter) -> None:
    """Runs one build to its end. If `reporter` raises, the build is stopped."""
    tag = builds_tag(site) / name
    processes.stop(tag, grace=0)
    environment = s3_environment(site) | ({"HF_TOKEN": token} if token else {})
    child = processes.start(tag, [sys.executable, *arguments], environment, pipe_output=True)
    assert child.stdout
    try:
        with (
            kill_if_engine_dies(tag),
            raising_disk_full_error(site.folder),
            processes.log_path(tag).open("a", buffering=1) as log,
        ):
            for line in _lines(child.stdout, reporter.pause):
                if progress := parse_progress(line):
                    log.write(f"{_PROGRESS_PREFIX}{progress[0]}\n")
                    reporter.report(*progress)
        code = child.wait()
    finally:
        processes.stop(tag, grace=2)
        log_text = processes.log_tail(tag)
        with suppress(DiskFullError):
            stack_journal(site).write_log("build", log_text)
    if code:
        message = "\n".join(line for line in log_text.splitlines() if not line.startswith(_PROGRESS_PREFIX))[-2000:]
        if code == RefusedError.exit_code:
            raise RefusedError(message)
        if folder := _full_folder(site, message):
            raise disk_full_error(folder, message)
        raise SlipwayError(
            message if code == 1 and message else f"The build {processes.describe_exit(code)}. {message}"
        )


def _full_folder(site: Site, message: str) -> Path | None:
    """Returns the folder whose disk the build filled, if any. MinIO may blame the request, and the log may be empty."""
    if site.uses_builtin_s3:
        store = site.local_home.s3
        was_cut_off = "IncompleteBody" in message and is_full(store, _PARTS_IN_FLIGHT_BYTES)
        if was_cut_off or is_full(store) or (mentions_no_space(message) and "s3://" in message):
            return store
    return site.folder if is_full(site.folder) else None


def _lines(stream: IO[bytes], pause: Callable[[float], None]) -> Iterator[bytes]:
    """Yields the stream's lines, and calls `pause` between them so that a stalled build can be interrupted."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        with stream:
            for line in stream:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    while True:
        with suppress(queue.Empty):
            if not (line := lines.get(timeout=0.2)):
                return
            yield line
        pause(0)
