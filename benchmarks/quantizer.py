"""The quantizer's speed and memory, against llmcompressor and against targets. It needs 25 GB of free disk."""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from benchmarks.common import GIB, LARGE, Row, Run, download, hardware, print_rows, run
from benchmarks.peers import peer_command, peer_name, peers_python
from quantize.kernels import load_kernels
from storage.store import open_store
from tests.support.checkpoints import generated_checkpoint
from tests.support.hub import running_hub
from tests.support.minio import running_minio

PROFILES = ("w8a16", "w8a8", "fp8", "w4a16")
HUB_BANDWIDTH = 200e6


def run_slipway(source: Path, profile: str, scratch: Path) -> Run:
    """Quantizes with an empty cache, so that the time includes the digest of the source folder."""
    command = [sys.executable, "-m", "quantize", source, scratch / "out" / "artifact", "--profile", profile]
    return run(command, scratch / "out", SLIPWAY_CACHE=str(scratch / "out" / "cache"))


def run_peer(source: Path, profile: str, route: str, scratch: Path) -> Run:
    return run(peer_command(source, scratch / "out", profile, route), scratch / "out", HF_HUB_OFFLINE="1")


def compare_with_peer(source: Path, scratch: Path) -> Iterator[Row]:
    # These untimed runs load both programs and the source into the page cache.
    run([peers_python(), "-P", "-c", "import llmcompressor"])
    run_slipway(source, "w8a8", scratch)
    imports = min(run([sys.executable, "-c", "import quantize.command"]) for _ in range(3)).seconds
    routes = {route: run_peer(source, "w8a8", route, scratch) for route in ("oneshot", "model_free_ptq")}
    route, slower = sorted(routes, key=routes.__getitem__)
    for profile in sorted(PROFILES, key=lambda name: name != "w8a8"):
        peer = routes[route] if profile == "w8a8" else run_peer(source, profile, route, scratch)
        slipway = sorted(run_slipway(source, profile, scratch) for _ in range(3))[1]
        ratio = peer.seconds / slipway.seconds
        result = f"{slipway.seconds:.2f} s against {peer.seconds:.1f} s by `{route}`: {ratio:.1f}×"
        yield f"`{profile}`, whole process", result, "3×", ratio >= 3
        if profile == "w8a8":
            other = f"{ratio:.1f}× (`{slower}` takes {routes[slower].seconds:.1f} s)"
            yield "the same, against the goal", other, "10×", ratio >= 10
            work, theirs = slipway.seconds - imports, float(peer.output.split()[-1])
            result = f"{work:.2f} s against {theirs:.1f} s: {theirs / work:.1f}×"
            yield "the same, without imports", result, "6×", theirs / work >= 6
            result = f"{slipway.peak_bytes / 2**20:.0f} MiB against {peer.peak_bytes / GIB:.1f} GiB"
            yield "the same, peak memory", result, "1 GiB", slipway.peak_bytes < GIB


def hub_to_s3(source: Path, scratch: Path) -> Iterator[Row]:
    with running_hub() as hub, running_minio(scratch) as access:
        commit, hub.rate = hub.publish(LARGE, source, copy=False), HUB_BANDWIDTH
        open_store("s3://benchmark", access).ensure_bucket()
        urls = [f"{hub.url}/{LARGE}/resolve/{commit}/{path.name}" for path in source.iterdir()]
        began = time.perf_counter()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(_download_and_discard, urls))
        download_seconds = time.perf_counter() - began
        command = [sys.executable, "-m", "quantize", LARGE, "s3://benchmark/model/", "--profile", "w8a8"]
        slipway = run(command, HF_ENDPOINT=hub.url, HF_TOKEN="", **access.environment())
    shutil.rmtree(scratch / "data")
    ratio = slipway.seconds / download_seconds
    result = f"{slipway.seconds:.1f} s against {download_seconds:.1f} s for only downloading: {ratio:.2f}×"
    yield f"`w8a8`, stand-in Hub at {HUB_BANDWIDTH / 1e6:.0f} MB/s to MinIO", result, "at most 1.2×", ratio <= 1.2
    yield "the same, peak memory", f"{slipway.peak_bytes / 2**20:.0f} MiB", "1 GiB", slipway.peak_bytes < GIB


def scale_with_size(_source: Path, scratch: Path) -> Iterator[Row]:
    """Measures scaling on sparse files, since real ones would take minutes to write. Values do not affect the time."""
    runs = []
    for layers, hidden in ((24, 2048), (63, 4096)):
        sizes = {"layers": layers, "hidden": hidden, "inner": 4 * hidden, "vocabulary": 24576}
        folder = generated_checkpoint(scratch / "generated", **sizes, layers_a_file=8, sparse=True)
        runs.append((sum(path.stat().st_size for path in folder.iterdir()) / 1e9, run_slipway(folder, "w8a8", scratch)))
        shutil.rmtree(folder)
    (small_gb, small), (large_gb, large) = runs
    work = f"`w8a8`, a generated {large_gb:.0f} GB checkpoint"
    yield f"{work}, peak memory", f"{large.peak_bytes / 2**20:.0f} MiB", "1 GiB", large.peak_bytes < GIB
    for name, time_of in (("time", lambda one: one.seconds), ("time in Slipway's own code", lambda one: one.user)):
        growth = time_of(large) / large_gb / (time_of(small) / small_gb)
        result = f"{time_of(large):.1f} s against {time_of(small):.1f} s for {small_gb:.1f} GB: {growth:.2f}× a byte"
        yield f"the same, {name}", result, "linear (1.3× a byte)", growth <= 1.3


def _download_and_discard(url: str) -> None:
    with requests.get(url, stream=True, timeout=60) as response:
        response.raise_for_status()
        while response.raw.read(2**20):
            pass


def main() -> None:
    parts = {"peer": compare_with_peer, "hub": hub_to_s3, "size": scale_with_size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen, source = parser.parse_args().only or parts, download(LARGE)
    kernels = "native kernels" if load_kernels().__name__.endswith("_kernels") else "numpy, without the native kernels"
    print(f"{LARGE} beside {peer_name()}; {hardware()}; {kernels}.\n")
    print("| work | measured | target | met |\n|---|---|---|---|", flush=True)
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
            print_rows(parts[name](source, Path(scratch)))


if __name__ == "__main__":
    main()
