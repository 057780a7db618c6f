"""The time from a Hub repo to a first reply, by `slipway up` and by hand: `python -m benchmarks.end_to_end`.

Both sides start with no cached model, build w8a16, put it in MinIO, and answer one conversation with four candidates.
Slipway also runs Pulumi, preflight and the default stress check, which the steps by hand leave out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.common import LARGE
from benchmarks.peers import peer_command, peer_name, peers_python
from storage.store import open_store
from tests.support.minio import running_minio
from tests.support.slipway import ROOT, Slipway, ask

TARGET_SPEEDUP = 3.5
_DOWNLOAD_SCRIPT = """
import sys
from huggingface_hub import snapshot_download
snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*.safetensors", "*.json", "*.txt"])
"""
# fp32, since bf16 is several times slower on a processor without instructions for it.
_GENERATE_SCRIPT = """
import sys, time, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
unpacked = CompressedTensorsConfig(run_compressed=False)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32, quantization_config=unpacked)
prompt = tokenizer(sys.argv[2], return_tensors="pt")
sampling = dict(do_sample=True, top_k=40, num_return_sequences=4, max_new_tokens=48)
began = time.perf_counter()
print(tokenizer.batch_decode(model.generate(**prompt, **sampling, stop_strings=["\\n"], tokenizer=tokenizer)))
print(time.perf_counter() - began)
"""


class Stopwatch:
    def __init__(self):
        self.laps, self._last = {}, time.perf_counter()

    def lap(self, name):
        now = time.perf_counter()
        self.laps[name], self._last = now - self._last, now


def with_slipway(repo, folder):
    file = folder / "submission.json"
    file.write_text(json.dumps(yaml.safe_load((ROOT / "examples" / "smollm2.yaml").read_text()) | {"model_repo": repo}))
    with Slipway(folder) as slipway:
        del slipway.environment["SLIPWAY_PLATFORM"]
        stopwatch = Stopwatch()
        outputs = slipway.json("up", file)
        stopwatch.lap("Pulumi, preflight, MinIO's start")
        prompt = ask(outputs["url"]).json()["predictions"][0]["model_input"]
        stopwatch.lap("reply")
        slipway.run("destroy", outputs["submission_id"])
    stopwatch.laps["Pulumi, preflight, MinIO's start"] -= sum(outputs["timings"].values())
    return outputs["timings"] | stopwatch.laps, prompt


def by_hand(repo, prompt, folder):
    def run(*command):
        environment = os.environ | {"HF_HOME": str(folder / "cache")}
        arguments = [str(word) for word in command]
        return subprocess.run(arguments, check=True, capture_output=True, cwd=folder, env=environment).stdout

    with running_minio(folder) as access:
        store = open_store("s3://models", access)
        store.ensure_bucket()
        stopwatch = Stopwatch()
        run(sys.executable, "-c", _DOWNLOAD_SCRIPT, repo, folder / "source")
        stopwatch.lap("download")
        run(*peer_command(folder / "source", folder / "quantized", "w8a16"))
        stopwatch.lap(peer_name())
        for path in (folder / "quantized").iterdir():
            store.client.upload_file(str(path), "models", path.name)
        stopwatch.lap("upload")
        reply = float(run(peers_python(), "-c", _GENERATE_SCRIPT, folder / "quantized", prompt).split()[-1])
        stopwatch.lap("load in transformers")
    stopwatch.laps["load in transformers"] -= reply
    return stopwatch.laps | {"reply": reply}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=LARGE)
    repo = parser.parse_args().repo
    peers_python()
    with tempfile.TemporaryDirectory() as folder:
        ours, prompt = with_slipway(repo, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        theirs = by_hand(repo, prompt, Path(folder))
    print(f"| {repo} | seconds | of which |\n|---|---|---|")
    for name, laps in (("`slipway up`", ours), ("by hand", theirs)):
        parts = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in laps.items())
        print(f"| {name} | {sum(laps.values()):.1f} | {parts} |")
    print(f"\n{sum(theirs.values()) / sum(ours.values()):.2f}× as fast; the target is {TARGET_SPEEDUP}×.")


if __name__ == "__main__":
    main()
