"""A model of Llama 3 8B's shape, from `slipway up` to ready, beside its build alone. `python -m benchmarks.real_size`.

It needs 20 GB of disk and 16 GB of memory. The checkpoint is generated, and mostly holes: no time depends on a value.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.quantizer import hardware, run
from tests.support.checkpoints import generated_checkpoint
from tests.support.gates import TINY_GATE
from tests.support.slipway import Slipway

SHAPE = {"layers": 32, "hidden": 4096, "inner": 14336, "vocabulary": 128256, "heads": 32, "kv_heads": 8}
TARGET = 1.5


def alone(source, folder):
    """Into the S3 server of the local target. The folder's digest is not yet known, as in a first `up`."""
    with Slipway(folder) as slipway:
        slipway.bucket("alone").ensure_bucket()
        variables = slipway.s3().environment() | {"XDG_CACHE_HOME": str(folder / "own-cache")}
        command = [sys.executable, "-m", "quantize", source, "s3://alone/model/", "--progress", "json"]
        digest = run([sys.executable, "-c", _DIGEST, source], **variables).seconds
        return {"digest": digest, "build": run(command, **variables).seconds}


_DIGEST = "import sys; from storage.folder_source import FolderSource; FolderSource(sys.argv[1]).commit"


def up(source, folder):
    """With a check of one short request."""
    with Slipway(folder, XDG_CACHE_HOME=str(folder / "own-cache")) as slipway:
        slipway.platform(gate=TINY_GATE | {"requests": 1})
        file = slipway.submission(source, generation_params={"best_of": 1, "max_output_tokens": 2})
        began = time.perf_counter()
        process = slipway.start("up", file, "--json")
        output, errors = process.communicate()
        seconds = time.perf_counter() - began
        if process.returncode:
            sys.exit(errors)
        timings = json.loads(output)["timings"]
    return timings | {"the digest, Pulumi and MinIO's start": seconds - sum(timings.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, laps = parser.parse_args().runs, {alone: [], up: []}
    print(f"{hardware()}.\n\n| run | seconds | of which |\n|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
        source = generated_checkpoint(Path(scratch) / "source", **SHAPE, layers_a_file=8, sparse=True)
        time.sleep(2)  # a digest is remembered only of files that have settled
        for _ in range(runs):
            for work, name in ((alone, "`python -m quantize`"), (up, "`slipway up`")):
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    laps[work].append(lap := work(source, Path(folder)))
                parts = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in lap.items())
                print(f"| {name} | {sum(lap.values()):.1f} | {parts} |", flush=True)
    ours, whole = (median(sum(lap.values()) for lap in laps[work]) for work in (up, alone))
    build = median(lap["build"] for lap in laps[alone])
    print(f"\n{ours / whole:.2f}× as long; the target is {TARGET}×. Without the peer's digest, {ours / build:.2f}×.")


if __name__ == "__main__":
    main()
