"""Helpers that the benchmarks share: the models, timing of processes, and Markdown output."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from storage.folder_source import cores

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GIB = 2**30

# The work, the measurement, the target, and whether the target was met.
Row = tuple[str, str, str, bool]


@dataclass(frozen=True, order=True)
class Run:
    seconds: float
    user: float
    system: float
    peak_bytes: int
    output: str


def download(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def run(command: list, remove: Path | None = None, **variables: str) -> Run:
    """Measures a command, run with extra environment variables. The folder `remove` is deleted afterwards."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        if remove:
            shutil.rmtree(remove, ignore_errors=True)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(seconds, usage.ru_utime, usage.ru_stime, peak, output.read())


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {cores()} cores, {psutil.virtual_memory().total / GIB:.0f} GiB"


def print_rows(rows: Iterable[Row]) -> None:
    for work, result, target, met in rows:
        print(f"| {work} | {result} | {target} | {'yes' if met else 'NO'} |", flush=True)
