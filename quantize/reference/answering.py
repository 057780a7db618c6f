"""The child process of `asking`: arguments in, one JSON document out."""

import gc
import json
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from submission.errors import RefusedError

_MODULES = {"model": "quantize.architectures.meta", "tokenizer": "quantize.reference.tokenizer"}
# Beyond what the imports take.
_CPU_SECONDS = 30
_MEMORY_BYTES = 2**31
# transformers imports these wherever they are installed, which takes seconds.
_UNUSED = {"model": ("sklearn", "scipy", "torchvision"), "tokenizer": ("torch", "accelerate", "sklearn", "scipy")}


class _TooSlow(BaseException):
    pass


def answer(question: str, job: bytes) -> bytes:
    function: Callable[..., Any] = import_module(_MODULES[question]).answer
    try:
        outcome = {"answer": function(**pickle.loads(job))}
    except RefusedError as error:
        outcome = {"refusal": str(error)}
    except (MemoryError, _TooSlow):
        files = "config.json" if question == "model" else "its tokenizer"
        outcome = {"refusal": f"transformers needs too much time or memory to read {files}. Copy the base model's."}
    return json.dumps(outcome).encode()


def main(question: str) -> NoReturn:
    job, output = sys.stdin.buffer.read(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules.update(dict.fromkeys(_UNUSED[question]))  # type: ignore[arg-type]
    # Imports make no garbage, and looking for it takes a third of their time.
    gc.disable()
    import_module(_MODULES[question])
    gc.freeze()
    gc.enable()
    _limit()
    with output:
        output.write(answer(question, job))
    os._exit(0)  # unloading torch takes half a second


def _limit() -> None:
    def too_slow(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGPROF, too_slow)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    with suppress(OSError, ValueError):  # not Linux, or a lower limit is in force
        # The second ends what never returns to Python.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (4 * _CPU_SECONDS,) * 2)
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + _MEMORY_BYTES,) * 2)
