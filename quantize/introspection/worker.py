"""The worker process. It reads pickled arguments from stdin and prints JSON lines, of which the last is the result."""

import gc
import json
import os
import pickle
import sys
from importlib import import_module
from typing import NoReturn

from quantize.introspection import limits
from quantize.introspection.errors import UnknownModelTypeError
from submission.errors import DiskFullError, RefusedError

_MODULES = {
    "model": "quantize.architectures.meta_model",
    "tokenizer": "quantize.introspection.tokenizer_query",
    "encoding": "quantize.introspection.encoding_query",
}
# The limit excludes imports. The stages that a submission can most easily prolong have smaller budgets.
_CPU_SECONDS = 30
# transformers would import these modules if they are installed, which takes seconds.
_BLOCKED = {"model": ("sklearn", "scipy", "torchvision"), "tokenizer": ("torch", "accelerate", "sklearn", "scipy")}


def answer(query: str, job: bytes) -> bytes:
    function = import_module(_MODULES[query]).answer
    files = "config.json" if query == "model" else "its tokenizer"
    over_limit = f"transformers needs too much time or memory to read {files}. Copy the base model's."
    try:
        with limits.cpu_budget(_CPU_SECONDS, over_limit):
            outcome = {"answer": function(**pickle.loads(job))}
    except RefusedError as error:
        outcome = {"refusal": str(error), "unknown_model_type": isinstance(error, UnknownModelTypeError)}
    except DiskFullError:
        outcome = {"disk_full": True}
    except MemoryError:
        outcome = {"refusal": over_limit}
    return json.dumps(outcome).encode()


def main(query: str) -> NoReturn:
    job, output = sys.stdin.buffer.read(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules.update(dict.fromkeys(_BLOCKED.get(query, ())))  # type: ignore[arg-type]
    # Imports create no garbage, and the collector would take a third of their time.
    gc.disable()
    import_module(_MODULES[query])
    gc.freeze()
    gc.enable()
    limits.enforce(output)
    with output:
        output.write(answer(query, job))
    os._exit(0)  # unloading torch takes half a second
