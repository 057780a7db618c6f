"""Downloads of artifacts that run in the background: in this process, or in another container of its pod."""

import asyncio
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from serving.artifacts.cache import cache_folder, fetch_artifact, fetch_artifact_by_shard
from serving.artifacts.shard_downloader import ShardDownloader
from storage.store import is_loopback
from submission.errors import SlipwayError
from submission.spec import Role

# The downloader's container writes this file beside an artifact's folder. It is empty, or says why the download failed.
FINISHED_FILE = "finished"
# The subfolders of a server's cache, besides one for each assignment's model.
REWARD_FOLDER, COMPILED_FOLDER = "reward", "compiled"


@dataclass(frozen=True)
class Download:
    # The verified artifact.
    folder: "asyncio.Future[Path]"
    # Gives each shard of an S3 artifact as it arrives.
    shards: ShardDownloader | None = None

    def cancel(self) -> None:
        self.folder.cancel()
        if self.shards:
            self.shards.stop_waiting()


def start_download(source: str, role: Role, cache: Path, wait_for_build: bool) -> Download:
    result: Future[Path] = Future()
    shards, store_is_local = None, is_loopback(os.environ.get("AWS_ENDPOINT_URL_S3", ""))
    if source.startswith("s3://"):
        shards = ShardDownloader(cache_folder(cache, source), wait_for_build, store_is_local)

    def run() -> None:
        try:
            fetched = (
                fetch_artifact_by_shard(source, role, cache, shards) if shards else fetch_artifact(source, role, cache)
            )
            result.set_result(fetched)
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, name="download", daemon=True).start()
    return Download(asyncio.wrap_future(result), shards)


def follow_downloader(source: str, cache: Path) -> Download:
    """Waits for `python -m serving.downloader` to fetch the artifact."""

    async def wait() -> Path:
        while not (cache / FINISHED_FILE).exists():
            await asyncio.sleep(0.05)
        if problem := (cache / FINISHED_FILE).read_text():
            raise SlipwayError(problem)
        return cache_folder(cache, source)

    return Download(asyncio.ensure_future(wait()))
