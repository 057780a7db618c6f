"""The time from `slipway up` to ready for a model of Llama 3 8B's shape, against the time of its build alone.

Run `python -m benchmarks.real_size`. It needs 20 GB of disk and 16 GB of memory. The checkpoint is a generated sparse
file, since no timing depends on the values.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import hardware, run
from stack_state.journal import Journal
from storage.folder_store import FolderStore
from tests.support.checkpoints import generated_checkpoint
from tests.support.gates import TINY_GATE
from tests.support.slipway import Slipway

SHAPE = {"layers": 32, "hidden": 4096, "inner": 14336, "vocabulary": 128256, "heads": 32, "kv_heads": 8}
TARGET_RATIO = 1.5


def time_build(source, folder):
    """Times a build into the local target's S3 server, with no cached digest, as in a first `up`."""
    with Slipway(folder) as slipway:
        slipway.bucket("alone").ensure_bucket()
        variables = slipway.s3().environment() | {"SLIPWAY_CACHE": str(folder / "own-cache")}
        command = [sys.executable, "-m", "quantize", source, "s3://alone/model/", "--progress", "json"]
        digest = run([sys.executable, "-c", _DIGEST_SCRIPT, source], **variables).seconds
        return {"digest": digest, "build": run(command, **variables).seconds}, None


_DIGEST_SCRIPT = "import sys; from storage.folder_source import FolderSource; FolderSource(sys.argv[1]).commit"


def time_up(source, folder):
    """Times `slipway up`, with a stress check of one short request."""
    with Slipway(folder) as slipway:
        slipway.platform(gate=TINY_GATE | {"requests": 1})
        file = slipway.submission(source, generation_params={"best_of": 1, "max_output_tokens": 2})
        began = time.time()
        timings = slipway.json("up", file)["timings"]
        ended = time.time()
        ready = next(
            event.time
            for event in Journal(FolderStore(slipway.home.journal)).stack("m_v1").events()
            if event.name == "endpoint"
        )
    stages = {"build": timings["build_model"], "the rest of the load": timings["engine"] + timings["endpoint"]}
    return {"Pulumi, the digest and MinIO's start": ready - began - sum(stages.values()), **stages}, ended - ready


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, totals = parser.parse_args().runs, {time_build: [], time_up: []}
    print(f"{hardware()}.\n\n| run | seconds | of which | then the check and the route |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
        source = generated_checkpoint(Path(scratch) / "source", **SHAPE, layers_a_file=8, sparse=True)
        time.sleep(2)  # a digest is cached only for files that have not just changed
        for _ in range(runs):
            for work, name in ((time_build, "`python -m quantize`"), (time_up, "`slipway up`, to ready")):
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    laps, after = work(source, Path(folder))
                totals[work].append(sum(laps.values()))
                parts = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in laps.items())
                print(f"| {name} | {totals[work][-1]:.1f} | {parts} | {after or 0:.1f} |", flush=True)
    ratio = median(totals[time_up]) / median(totals[time_build])
    print(f"\nThe medians' ratio is {ratio:.2f}; the target is at most {TARGET_RATIO}.")


if __name__ == "__main__":
    main()
