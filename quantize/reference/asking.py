"""Puts a question about an outsider's files to transformers.

In a process of its own: the asker never imports torch, and files that take all memory or time end only that one.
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

from storage.cache import cache_folder
from storage.folder import FolderStore
from submission.disk import disk_full_error, preferred_temp_folder, writing_to
from submission.errors import RefusedError, SlipwayError

Question = Literal["model", "tokenizer", "encoding"]

_WALL_SECONDS = 600
_REMEMBERED_BYTES = 2**28
_LIBRARIES = ("transformers", "tokenizers", "compressed-tensors")
# No token or key is among them.
_INHERITED = ("PATH", "HOME", "USER", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX")
_SET = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_START = "import sys; sys.path[:] = sys.argv[2:]; from quantize.reference.answering import main; main(sys.argv[1])"


def ask(question: Question, label: str, **arguments: Any) -> Any:
    """What `answering` says. `label` names the files' source in a refusal."""
    # Unlike a pickle, this does not depend on which equal strings are one object.
    asked = json.dumps([question, arguments], default=lambda data: xxh3_128(data).hexdigest()).encode()
    folder, key = cache_folder() / "reference", xxh3_128(_fingerprint() + asked).hexdigest() + ".json"
    with suppress(SlipwayError, ValueError):
        return json.loads(FolderStore(folder).get(key) or b"")["answer"]
    said = in_a_child(question, pickle.dumps(arguments))
    outcome = json.loads(said)
    if "disk_full" in outcome:
        raise disk_full_error(preferred_temp_folder())
    if "refusal" in outcome:
        raise RefusedError(f"{label}: {outcome['refusal']}")
    with suppress(SlipwayError, OSError):
        FolderStore(folder).put(key, said)
        _forget_the_oldest(folder)
    return outcome["answer"]


def in_a_child(question: Question, job: bytes) -> bytes:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _SET
    command = [sys.executable, "-P", "-c", _START, question, str(Path(__file__).parents[2]), *filter(None, sys.path)]
    try:
        # A child that is killed at its limit cannot remove its own files.
        with writing_to(preferred_temp_folder()), TemporaryDirectory(prefix="slipway-") as scratch:
            variables["TMPDIR"] = scratch
            done = subprocess.run(command, input=job, capture_output=True, timeout=_WALL_SECONDS, env=variables)
    except subprocess.TimeoutExpired:
        raise SlipwayError(f"transformers did not describe the {question} in {_WALL_SECONDS} s. Try again.") from None
    # Rust aborts when it is refused memory.
    hit_a_limit = bool(done.stdout) and -done.returncode in (signal.SIGPROF, signal.SIGABRT)
    if done.returncode and not hit_a_limit:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
        raise SlipwayError(f"transformers is needed to describe this {question}, and its process failed: {last}")
    return done.stdout.rstrip().rpartition(b"\n")[2]


@cache
def _fingerprint() -> bytes:
    """Of all that answers: the libraries, and the code that asks them."""
    digest, package = xxh3_128(), Path(__file__).parents[1]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            digest.update(version(library).encode())
    for path in sorted([*package.glob("reference/*.py"), *package.glob("architectures/*.py")]):
        digest.update(path.read_bytes())
    return digest.digest()


def _forget_the_oldest(folder: Path) -> None:
    room = _REMEMBERED_BYTES
    for _, size, path in sorted(
        ((p.stat().st_mtime, p.stat().st_size, p) for p in folder.glob("*.json")), reverse=True
    ):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)
