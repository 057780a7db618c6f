"""Runs jobs on a thread pool, reports progress, and stops promptly on the first error or signal."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from quantize.progress import Progress

# After a failure, the other jobs get this long to abort their uploads. A job that hangs in a read is then abandoned.
GRACE_SECONDS = 2.0


def run_jobs(jobs: Sequence[Callable[[], object]], threads: int, progress: Progress, stop: threading.Event) -> None:
    pool = ThreadPoolExecutor(max(1, threads))
    futures = []
    try:
        futures += [pool.submit(job) for job in jobs]
        while True:
            done, pending = wait(futures, timeout=1, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not pending:
                return
            progress.tick()
    except BaseException:
        stop.set()
        wait([future for future in futures if not future.cancel()], timeout=GRACE_SECONDS)
        raise
    finally:
        pool.shutdown(wait=False)
