"""The quantizer's speed and memory, each figure beside its target. It needs 25 GB of free disk."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
from huggingface_hub import snapshot_download

from benchmarks.peers import peer_command, peer_name, peers_python
from quantize.shards import arithmetic
from storage.folder_source import cores
from storage.store import open_store
from tests.support.checkpoints import generated_checkpoint
from tests.support.hub import running_hub
from tests.support.minio import running_minio

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROFILES = ("w8a16", "w8a8", "fp8", "w4a16")
HUB_RATE = 200e6
GIB = 2**30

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


def run(command: list, **variables: str) -> Run:
    """Times one whole process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(seconds, usage.ru_utime, usage.ru_stime, peak, output.read())


def ours(source: Path, profile: str, scratch: Path) -> Run:
    """With an empty cache, so that the time includes the digest of the source folder."""
    try:
        command = [sys.executable, "-m", "quantize", source, scratch / "out" / "artifact", "--profile", profile]
        return run(command, XDG_CACHE_HOME=str(scratch / "out" / "cache"))
    finally:
        shutil.rmtree(scratch / "out", ignore_errors=True)


def peers(source: Path, profile: str, route: str, scratch: Path) -> Run:
    try:
        return run(peer_command(source, scratch / "out", profile, route), HF_HUB_OFFLINE="1")
    finally:
        shutil.rmtree(scratch / "out", ignore_errors=True)


def beside_the_peer(source: Path, scratch: Path) -> Iterator[Row]:
    # Untimed: both programs' files, and the source, come into the page cache.
    run([peers_python(), "-P", "-c", "import llmcompressor"])
    ours(source, "w8a8", scratch)
    imports = min(run([sys.executable, "-c", "import quantize.command"]) for _ in range(3)).seconds
    routes = {route: peers(source, "w8a8", route, scratch) for route in ("oneshot", "model_free_ptq")}
    route, slower = sorted(routes, key=routes.__getitem__)
    for profile in sorted(PROFILES, key=lambda name: name != "w8a8"):
        peer = routes[route] if profile == "w8a8" else peers(source, profile, route, scratch)
        mine = sorted(ours(source, profile, scratch) for _ in range(3))[1]
        ratio = peer.seconds / mine.seconds
        result = f"{mine.seconds:.2f} s against {peer.seconds:.1f} s by `{route}`: {ratio:.1f}×"
        yield f"`{profile}`, whole process", result, "3×", ratio >= 3
        if profile == "w8a8":
            other = f"{ratio:.1f}× (`{slower}` takes {routes[slower].seconds:.1f} s)"
            yield "the same, against the goal", other, "10×", ratio >= 10
            work, theirs = mine.seconds - imports, float(peer.output.split()[-1])
            result = f"{work:.2f} s against {theirs:.1f} s: {theirs / work:.1f}×"
            yield "the same, without imports", result, "6×", theirs / work >= 6
            result = f"{mine.peak_bytes / 2**20:.0f} MiB against {peer.peak_bytes / GIB:.1f} GiB"
            yield "the same, peak memory", result, "1 GiB", mine.peak_bytes < GIB


def hub_to_s3(source: Path, scratch: Path) -> Iterator[Row]:
    with running_hub() as hub, running_minio(scratch) as access:
        commit, hub.rate = hub.publish(MODEL, source, copy=False), HUB_RATE
        open_store("s3://benchmark", access).ensure_bucket()
        began = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(_discard, [f"{hub.url}/{MODEL}/resolve/{commit}/{path.name}" for path in source.iterdir()]))
        alone = time.perf_counter() - began
        command = [sys.executable, "-m", "quantize", MODEL, "s3://benchmark/model/", "--profile", "w8a8"]
        mine = run(command, HF_ENDPOINT=hub.url, HF_TOKEN="", **access.environment())
    shutil.rmtree(scratch / "data")
    ratio = mine.seconds / alone
    result = f"{mine.seconds:.1f} s against {alone:.1f} s for only downloading: {ratio:.2f}×"
    yield f"`w8a8`, stand-in Hub at {HUB_RATE / 1e6:.0f} MB/s to MinIO", result, "at most 1.2×", ratio <= 1.2
    yield "the same, peak memory", f"{mine.peak_bytes / 2**20:.0f} MiB", "1 GiB", mine.peak_bytes < GIB


def ten_times_the_size(_source: Path, scratch: Path) -> Iterator[Row]:
    """The sources are mostly holes, or making them would take minutes. The arithmetic is the same on any values."""
    runs = []
    for layers, hidden in ((24, 2048), (63, 4096)):
        sizes = {"layers": layers, "hidden": hidden, "inner": 4 * hidden, "vocabulary": 24576}
        folder = generated_checkpoint(scratch / "generated", **sizes, layers_a_file=8, sparse=True)
        runs.append((sum(path.stat().st_size for path in folder.iterdir()) / 1e9, ours(folder, "w8a8", scratch)))
        shutil.rmtree(folder)
    (small_gb, small), (large_gb, large) = runs
    work = f"`w8a8`, a generated {large_gb:.0f} GB checkpoint"
    yield f"{work}, peak memory", f"{large.peak_bytes / 2**20:.0f} MiB", "1 GiB", large.peak_bytes < GIB
    for name, time_of in (("time", lambda one: one.seconds), ("time in Slipway's own code", lambda one: one.user)):
        growth = time_of(large) / large_gb / (time_of(small) / small_gb)
        result = f"{time_of(large):.1f} s against {time_of(small):.1f} s for {small_gb:.1f} GB: {growth:.2f}× a byte"
        yield f"the same, {name}", result, "linear (1.3× a byte)", growth <= 1.3


def _discard(url: str) -> None:
    with requests.get(url, stream=True, timeout=60) as response:
        response.raise_for_status()
        while response.raw.read(2**20):
            pass


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {cores()} cores, {psutil.virtual_memory().total / GIB:.0f} GiB"


def main() -> None:
    parts = {"peer": beside_the_peer, "hub": hub_to_s3, "size": ten_times_the_size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen, source = parser.parse_args().only or parts, download(MODEL)
    kernels = "native kernels" if arithmetic().__name__.endswith("_kernels") else "numpy, without the native kernels"
    print(f"{MODEL} beside {peer_name()}; {hardware()}; {kernels}.\n")
    print("| work | measured | target | met |\n|---|---|---|---|", flush=True)
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
            for work, result, target, met in parts[name](source, Path(scratch)):
                print(f"| {work} | {result} | {target} | {'yes' if met else 'NO'} |", flush=True)


if __name__ == "__main__":
    main()
