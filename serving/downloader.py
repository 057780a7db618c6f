"""`python -m serving.downloader ASSIGNMENT FOLDER` fetches what an engine is assigned, in a container of its pod.

That container has the S3 credentials, so the one that runs outsiders' models needs none. Unlike KServe's downloader it
runs beside the image pull and the engine's imports, follows a build shard by shard, and stays for the next model.
It also reports the engine's usage.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from serving.artifacts.downloads import COMPILED_FOLDER, FINISHED_FILE, REWARD_FOLDER, start_download
from serving.engine_server.assignments import AssignmentFile
from serving.usage_uploader import UsageUploader
from storage.folder_store import FolderStore
from storage.store import open_store
from submission.assignment import Assignment
from submission.errors import SlipwayError
from submission.spec import Role
from submission.usage import POD_USAGE_FOLDER, USAGE_URI_VARIABLE

log = logging.getLogger("serving")

# More archives than this, or larger ones, are not an engine's work.
_MAX_ARCHIVES, _MAX_ARCHIVE_BYTES = 8, 2**30


async def _fetch(assignment: Assignment, source: str, role: Role, cache: Path) -> None:
    files = FolderStore(cache)
    if files.get(FINISHED_FILE) == b"":
        return
    files.delete([FINISHED_FILE])
    log.info("Fetching %s%s.", source, ", as soon as it is built" if assignment.engine else "")
    download = start_download(source, role, cache, wait_for_build=bool(assignment.engine))
    try:
        compiled = [asyncio.to_thread(_fetch_compiled, assignment, cache.parent)] if role == "model" else []
        await asyncio.gather(download.folder, *compiled)
    except SlipwayError as error:
        if assignment.engine:
            raise
        files.put(FINISHED_FILE, str(error).encode())  # a spare's model may be gone, and the spare can do without
    else:
        files.put(FINISHED_FILE, b"")
        log.info("Fetched %s.", source)
    finally:
        download.cancel()


def _fetch_compiled(assignment: Assignment, root: Path) -> None:
    """Fetches what vLLM has compiled on each type of GPU. Without it the engine only starts more slowly."""
    if not assignment.compiled:
        return
    with suppress(SlipwayError, OSError):
        store, folder = open_store(assignment.compiled), root / COMPILED_FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        archives = [each for each in store.entries() if each.key.isalnum() and each.size <= _MAX_ARCHIVE_BYTES]
        for archive in archives[:_MAX_ARCHIVES]:
            store.download(archive.key, folder / archive.key)


async def _follow(assignments: AssignmentFile, root: Path) -> None:
    assignment, is_first = assignments.read(), True
    while True:
        fetches = (
            [_fetch(assignment, assignment.model, "model", root / assignment.id)]
            if assignment.engine or is_first
            else []
        )
        if assignment.reward and fetches:
            fetches.append(_fetch(assignment, assignment.reward, "reward", root / REWARD_FOLDER))
        fetching, changed = asyncio.gather(*fetches), asyncio.ensure_future(assignments.next_after(assignment))
        both: list[asyncio.Future[Any]] = [fetching, changed]
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        if fetching.done():
            fetching.result()
        assignment, is_first = await changed, False
        fetching.cancel()


def main() -> None:
    uri = os.environ.get(USAGE_URI_VARIABLE)
    usage = UsageUploader(Path(sys.argv[2]) / POD_USAGE_FOLDER, uri) if uri else None

    def stop(*_: object) -> None:
        if usage:
            usage.upload()
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    if usage:
        threading.Thread(target=usage.run, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    try:
        asyncio.run(_follow(AssignmentFile(Path(sys.argv[1])), Path(sys.argv[2])))
    except SlipwayError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
