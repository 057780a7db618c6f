"""Sends a query about untrusted files to the worker process, and caches the result.

The caller never imports torch, and files that exhaust memory or time kill only the worker.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from xxhash import xxh3_128

from quantize.introspection.errors import UnknownModelTypeError
from storage.cache import cache_folder
from storage.folder_store import FolderStore
from submission.disk import disk_full_error, preferred_temp_folder, raising_disk_full_error
from submission.errors import RefusedError, SlipwayError

# These describe a model's tensors, describe a tokenizer, and tokenize sample texts.
Query = Literal["model", "tokenizer", "encoding"]

_TIMEOUT_SECONDS = 600
_MAX_CACHE_BYTES = 2**28
_LIBRARIES = ("transformers", "tokenizers", "compressed-tensors")
# The worker's environment, which must hold no token or key.
_INHERITED_ENV = ("PATH", "HOME", "USER", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")
_FIXED_ENV = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from quantize.introspection.worker import main; main(sys.argv[1])"


def run_query(query: Query, label: str, **arguments: Any) -> Any:
    """Returns the worker's result for a query. `label` names the files' source in an error."""
    # The cache key is made from JSON, since equal arguments can have different pickles.
    request = json.dumps([query, arguments], default=lambda data: xxh3_128(data).hexdigest()).encode()
    folder, key = cache_folder() / "reference", xxh3_128(_fingerprint() + request).hexdigest() + ".json"
    with suppress(SlipwayError, ValueError):
        return json.loads(FolderStore(folder).get(key) or b"")["answer"]
    reply = run_in_worker(query, pickle.dumps(arguments))
    outcome = json.loads(reply)
    if "disk_full" in outcome:
        raise disk_full_error(preferred_temp_folder())
    if "refusal" in outcome:
        error = UnknownModelTypeError if outcome.get("unknown_model_type") else RefusedError
        raise error(f"{label}: {outcome['refusal']}")
    with suppress(SlipwayError, OSError):
        FolderStore(folder).put(key, reply)
        _evict_oldest(folder)
    return outcome["answer"]


def run_in_worker(query: Query, job: bytes) -> bytes:
    variables = {name: os.environ[name] for name in _INHERITED_ENV if name in os.environ} | _FIXED_ENV
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, query, str(Path(__file__).parents[2]), *filter(None, sys.path)]
    try:
        # A child that is killed at its limit cannot remove its own files.
        with raising_disk_full_error(preferred_temp_folder()), TemporaryDirectory(prefix="slipway-") as scratch:
            variables["TMPDIR"] = scratch
            done = subprocess.run(command, input=job, capture_output=True, timeout=_TIMEOUT_SECONDS, env=variables)
    except subprocess.TimeoutExpired:
        raise SlipwayError(f"transformers did not describe the {query} in {_TIMEOUT_SECONDS} s. Try again.") from None
    # SIGPROF is the limit on CPU time, and tokenizers aborts at the limit on memory. The worker has printed a refusal
    # in advance for these cases, so its last line is still a valid reply.
    hit_a_limit = bool(done.stdout) and -done.returncode in (signal.SIGPROF, signal.SIGABRT)
    if done.returncode and not hit_a_limit:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
        raise SlipwayError(f"transformers is needed to describe this {query}, and its process failed: {last}")
    return done.stdout.rstrip().rpartition(b"\n")[2]


@cache
def _fingerprint() -> bytes:
    """Returns a hash of everything that determines a result: the libraries' versions and the worker's code."""
    digest, package = xxh3_128(), Path(__file__).parent
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            digest.update(version(library).encode())
    for path in sorted([*package.glob("*.py"), *package.parent.glob("architectures/*.py")]):
        digest.update(path.read_bytes())
    return digest.digest()


def _evict_oldest(folder: Path) -> None:
    room = _MAX_CACHE_BYTES
    entries = ((path.stat().st_mtime, path.stat().st_size, path) for path in folder.glob("*.json"))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)
