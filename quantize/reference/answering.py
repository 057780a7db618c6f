"""The child process of `asking`: arguments in, lines of JSON out, of which the last counts."""

import gc
import json
import os
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

from quantize.reference import limits
from submission.errors import DiskFullError, RefusedError

_MODULES = {
    "model": "quantize.architectures.meta",
    "tokenizer": "quantize.reference.tokenizer",
    "encoding": "quantize.reference.encoding",
}
# Beyond what the imports take. The stages that an outsider can most easily prolong have smaller budgets.
_CPU_SECONDS = 30
# transformers imports these wherever they are installed, which takes seconds.
_UNUSED = {"model": ("sklearn", "scipy", "torchvision"), "tokenizer": ("torch", "accelerate", "sklearn", "scipy")}


def answer(question: str, job: bytes) -> bytes:
    function: Callable[..., Any] = import_module(_MODULES[question]).answer
    files = "config.json" if question == "model" else "its tokenizer"
    too_costly = f"transformers needs too much time or memory to read {files}. Copy the base model's."
    try:
        with limits.cpu_budget(_CPU_SECONDS, too_costly):
            outcome = {"answer": function(**pickle.loads(job))}
    except RefusedError as error:
        outcome = {"refusal": str(error)}
    except DiskFullError:
        outcome = {"disk_full": True}
    except MemoryError:
        outcome = {"refusal": too_costly}
    return json.dumps(outcome).encode()


def main(question: str) -> NoReturn:
    job, output = sys.stdin.buffer.read(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules.update(dict.fromkeys(_UNUSED.get(question, ())))  # type: ignore[arg-type]
    # Imports make no garbage, and looking for it takes a third of their time.
    gc.disable()
    import_module(_MODULES[question])
    gc.freeze()
    gc.enable()
    limits.enforce(output)
    with output:
        output.write(answer(question, job))
    os._exit(0)  # unloading torch takes half a second
