"""The life of an engine's server: it carries out one assignment after another, and drains on SIGTERM."""

import asyncio
import importlib
import logging
import secrets
import signal
import socket
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiohttp import web

from http_support.request_limits import raise_open_file_limit
from serving.engine_server.assignments import AssignmentFile
from serving.engine_server.server import EngineServer
from serving.engine_server.usage_meter import UsageMeter
from serving.engines.vllm.compile_cache import CompileCache
from serving.errors import EngineDownError
from serving.phases import StartupRecord
from storage.folder_store import FolderStore
from submission.assignment import Assignment
from submission.errors import SlipwayError
from submission.settings.engines import EngineConfig

if TYPE_CHECKING:
    from serving.engine_server.model_host import ModelHost

log = logging.getLogger(__name__)


@dataclass
class _Follower:
    config: EngineConfig
    assignments: AssignmentFile
    server: EngineServer
    host: "ModelHost"

    async def run(self) -> None:
        """Returns when a spare has reached its end. Raises if a model cannot be loaded, or the engine fails."""
        assignment, is_first = self.assignments.read(), True
        while True:
            changed = asyncio.ensure_future(self.assignments.next_after(assignment))
            try:
                await self._carry_out(assignment, changed, is_first)
                while not (await asyncio.wait([changed], timeout=1))[0]:
                    if assignment.expires and time.time() > assignment.expires:
                        return
                    await self._check_health()
            finally:
                changed.cancel()
            assignment, is_first = changed.result(), False

    async def _carry_out(self, assignment: Assignment, changed: "asyncio.Future[Any]", is_first: bool) -> None:
        await self._unload()
        self.server.meter.assign(assignment.engine)
        record = StartupRecord(assignment=assignment.id, engine=assignment.engine)
        if assignment.engine:
            if not await self._load(assignment, changed, record):
                return
        elif is_first:  # a spare warms up on the model that it is given
            try:
                await self._load(assignment, changed, StartupRecord())
            except SlipwayError as error:
                log.warning("This spare waits without a warm engine: %s", error)
            await self._unload()
        self.server.state = record
        if not assignment.engine:
            log.info("%s is a spare.", self.config.name)

    async def _load(self, assignment: Assignment, changed: "asyncio.Future[Any]", record: StartupRecord) -> bool:
        """Returns False if the assignment has changed before its model arrived."""
        started, download = time.perf_counter(), self.host.download(assignment, record)
        if not await _before(changed, self.host.wait_until_loadable(download)):
            download.cancel()
            return False
        service = await self.host.load(assignment, download, record)
        self.server.open(service, assignment.token or secrets.token_urlsafe())
        seconds = time.perf_counter() - started
        log.info(
            "%s is ready on %s, after %.1f s.", assignment.engine or "The spare", service.engine.description, seconds
        )
        return True

    async def _unload(self) -> None:
        if self.server.service:
            await self.server.close()
            await self.host.unload()

    async def _check_health(self) -> None:
        if failure := self.host.loader.failure_reason():  # the server exits, and its supervisor starts it again
            raise EngineDownError(failure)
        if self.server.service:
            with suppress(SlipwayError):
                await self.server.service.adapters.drop_abandoned()


async def _before(deadline: "asyncio.Future[Any]", work: Awaitable[None]) -> bool:
    """Does the work, and returns False if `deadline` came first."""
    task = asyncio.ensure_future(work)
    await asyncio.wait([task, deadline], return_when=asyncio.FIRST_COMPLETED)
    if deadline.done():
        task.cancel()
        return False
    task.result()
    return True


async def serve(
    config: EngineConfig,
    assignments: AssignmentFile,
    listener: socket.socket,
    cache: Path,
    compiled: CompileCache | None,
    has_downloader: bool,
    meter: UsageMeter,
) -> None:
    """Serves until a signal arrives and accepted calls are answered, or until a spare has reached its end."""
    raise_open_file_limit()
    server, stopping = EngineServer(compiled.folder if compiled else None, meter), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async def run(cleanup: AsyncExitStack) -> None:
        # The import runs in a thread, so that the event loop can answer health checks meanwhile.
        module = await asyncio.to_thread(importlib.import_module, "serving.engine_server.model_host")
        host = module.ModelHost(config, cache, compiled, has_downloader)
        cleanup.push_async_callback(host.loader.close)
        await _Follower(config, assignments, server, host).run()

    async with AsyncExitStack() as cleanup:
        await (runner := server.runner(config.serving.max_drain_seconds)).setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        running, metering = asyncio.create_task(run(cleanup)), asyncio.create_task(meter.run())
        await asyncio.wait([running, asyncio.create_task(stopping.wait())], return_when=asyncio.FIRST_COMPLETED)
        if has_expired := running.done():
            running.result()
        running.cancel()
        await asyncio.wait([running])
        await runner.cleanup()
        metering.cancel()
        await asyncio.wait([metering])
    if has_expired:  # without its folder, the server's supervisor ends too
        FolderStore(assignments.path.parent).clear()
