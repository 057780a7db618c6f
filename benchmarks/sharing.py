"""What sharing an engine saves and costs, beside the last release that had none: `python -m benchmarks.sharing`.

Name parts to run only those. `fleet` downloads SmolLM2-1.7B, and `join` needs 20 GB of disk and 16 GB of memory for a
generated model of Llama 3 8B's shape. The LoRAs have random values, since no figure depends on them.
"""

import argparse
import json
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import numpy as np
import requests
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from benchmarks.common import LARGE, SMALL, hardware, print_rows
from benchmarks.real_size import SHAPE
from serving.engines.lora import linear_shapes
from stack_state.journal import Journal
from storage.folder_store import FolderStore
from tests.released.release import SECOND_COMMIT, install_release
from tests.support.checkpoints import generated_checkpoint
from tests.support.gates import TINY_GATE
from tests.support.slipway import Slipway

MIB = 2**20
RANK = 16
# A stress check of one short request, which no figure here includes.
BRIEF = {"best_of": 1, "max_input_tokens": 64, "max_output_tokens": 2}
# Slipway's default request: 8 candidates of 64 tokens.
USUAL = {"best_of": 8, "max_input_tokens": 512, "max_output_tokens": 64, "min_tokens": 64, "seed": 0}


def random_lora(folder, base, seed=0):
    """Writes a LoRA of every linear layer of `base`, a repo or a folder."""
    config = Path(base, "config.json") if Path(base).is_dir() else Path(hf_hub_download(base, "config.json"))
    rng, tensors = np.random.default_rng(seed), {}
    for module, (rows, columns) in linear_shapes(json.loads(config.read_text())).items():
        for letter, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
            tensors[f"base_model.model.{module}.lora_{letter}.weight"] = 0.01 * rng.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    return folder


@contextmanager
def user(scratch, release=None, **platform):
    with tempfile.TemporaryDirectory(dir=scratch) as folder, Slipway(folder) as slipway:
        slipway.command = release.command if release else slipway.command
        slipway.platform(gate=TINY_GATE | {"requests": 1}, **platform)
        yield slipway


def footprint(slipway):
    """Returns the proportional memory of everything but the S3 server, and the bytes in S3."""
    serving = set(slipway.processes()) - set(slipway.processes("minio server"))
    workers = {child for each in slipway.processes("-m serving") for child in each.children()}
    memory = sum(each.memory_full_info().pss for each in serving | workers)
    return np.array([memory, sum(entry.size for entry in slipway.bucket().entries())]) / MIB


def fleet(scratch, release):
    """Deploys 20 variants and 20 LoRAs. The release gets one of each, since all would not fit in memory."""
    loras = [random_lora(scratch / f"lora{number}", LARGE, number) for number in range(20)]
    added = {}
    for peer, count in ((release, 1), (None, 20)):
        with user(scratch, peer) as slipway:
            urls, sizes = [slipway.json("up", slipway.submission(LARGE, "first_v1", BRIEF))["url"]], []
            for kind, models in (("variant", [LARGE] * count), ("LoRA", loras[:count])):
                sizes.append(footprint(slipway))
                files = [
                    slipway.submission(m, f"{kind.lower()}_v{n + 1}", BRIEF | {"top_k": n + 1})
                    for n, m in enumerate(models)
                ]
                done = slipway.json("up", *files, "--parallel", "2")
                urls += [each["url"] for each in (done if count > 1 else [done])]
                added[kind, count] = (footprint(slipway) - sizes[-1]) / count
            live, stored = sum(predict(url).ok for url in urls[1:]), footprint(slipway)[1]
    yield "all live at once", f"{live} of 40 answer", "40", live == 40
    adapters = 20 * added["LoRA", 20][1]
    yield (
        "S3",
        f"{stored:.0f} MiB: a base of {sizes[0][1]:.0f}, LoRAs of {adapters:.0f}",
        "one base",
        stored < sizes[0][1] + adapters + 1,
    )
    for kind in ("variant", "LoRA"):
        (memory, size), (old_memory, old_size) = added[kind, 20], added[kind, 1]
        result = f"{memory:.0f} MiB of memory and {size:.0f} in S3 (the release: {old_memory:.0f} and {old_size:.0f})"
        yield f"each {kind} adds", result, "128 MiB beside its adapter", memory - size <= 128


def seconds_to_ready(slipway, file):
    began = time.time()
    slipway.json("up", file)
    events = Journal(FolderStore(slipway.home.journal)).stack(file.stem).events()
    return next(event.time for event in events if event.name == "endpoint") - began


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def join(scratch, release):
    large = generated_checkpoint(scratch / "8b", **SHAPE, layers_a_file=8, sparse=True)
    for label, base in (("135M", SMALL), ("8B", large)):
        loras = [random_lora(scratch / f"{label}-{number}", base, number) for number in range(3)]
        time.sleep(2)  # a digest is cached only for files that have not just changed
        times = {"same": [], "variant": [], "LoRA": []}
        with user(scratch) as slipway:
            slipway.json("up", first := slipway.submission(base, "first_v1", BRIEF))
            for number, lora in enumerate(loras, 1):
                times["same"].append(timed(slipway.json, "up", first))
                variant = slipway.submission(base, f"variant_v{number}", BRIEF | {"top_k": number})
                times["variant"].append(seconds_to_ready(slipway, variant))
                times["LoRA"].append(seconds_to_ready(slipway, slipway.submission(lora, f"lora_v{number}", BRIEF)))
        before = {}
        if base == SMALL:  # two copies of the 8B do not fit in memory
            with user(scratch, release) as slipway:
                slipway.json("up", slipway.submission(base, "first_v1", BRIEF))
                for kind, model in (("variant", base), ("LoRA", loras[0])):
                    before[kind] = seconds_to_ready(slipway, slipway.submission(model, f"{kind.lower()}_v1", BRIEF))
        same = median(times["same"])
        for kind in ("variant", "LoRA"):
            taken, old = median(times[kind]), f"; the release: {before[kind]:.1f} s" if before else ""
            result = f"{taken:.1f} s, {taken / same:.2f}× an unchanged `up` of {same:.1f} s{old}"
            yield f"a {kind} of the {label} joins, to ready", result, "1.5×", taken <= 1.5 * same


def predict(url, number=0, **parameters):
    """Each number gives another prompt, so that no cache holds it."""
    prompt = f"{number} " + "The ship left the harbour at dawn, and the crew sang as they worked. " * 40
    return requests.post(url, json={"instances": [prompt], "parameters": parameters}, timeout=600)


def alternating(urls, rounds):
    """Returns the median seconds of each URL's requests, which are sent in rotation."""

    def ask(url, number):
        assert predict(url, number).ok

    return [median(each) for each in zip(*([timed(ask, url, n) for url in urls] for n in range(rounds)), strict=True)]


def deployed(slipway, model, name):
    return slipway.json("up", slipway.submission(model, name, USUAL))["url"]


def speed(scratch, release):
    with user(scratch) as ours, user(scratch, release) as theirs:
        new, old = alternating([deployed(each, SMALL, "m_v1") for each in (ours, theirs)], 21)
    yield (
        "a request through predictor and engine, 135M",
        f"{new:.3f} s against {old:.3f}: {new / old - 1:+.1%}",
        "+5%",
        new <= 1.05 * old,
    )
    for label, base, rounds in (("135M", SMALL, 11), ("1.7B", LARGE, 3)):
        lora = random_lora(scratch / f"speed-{label}", base)
        with user(scratch) as ours, user(scratch, engines={"max_adapter_rank": 0}) as merging:
            new, old = alternating([deployed(each, lora, "m_v1") for each in (ours, merging)], rounds)
        yield (
            f"a rank-16 LoRA against merged, {label}",
            f"{new:.3f} s against {old:.3f}: {new / old - 1:+.1%}",
            "+15%",
            new <= 1.15 * old,
        )


def neighbours(scratch, _release, **platform):
    def p90(url):
        replies = [predict(url, number + time.time()) for number in range(15)]
        statuses["neighbour"].update(reply.status_code for reply in replies)
        return quantiles([reply.elapsed.total_seconds() for reply in replies], n=10)[-1]

    def flood():
        while not done.is_set():
            statuses["flooder"][status := predict(flooder, time.time()).status_code] += 1
            time.sleep(0.5 * (status == 429))

    statuses, done = {"neighbour": Counter(), "flooder": Counter()}, threading.Event()
    with user(scratch, **platform) as slipway:
        neighbour, flooder = (
            deployed(slipway, SMALL, "a_v1"),
            deployed(slipway, random_lora(scratch / "flood", SMALL), "b_v1"),
        )
        alone, threads = p90(neighbour), [threading.Thread(target=flood) for _ in range(40)]
        for thread in threads:
            thread.start()
        beside = p90(neighbour)
        done.set()
        for thread in threads:
            thread.join()
    result = f"{beside:.2f} s against {alone:.2f} alone: {beside / alone:.2f}×"
    yield "a neighbour's p90 beside 40 flooding clients", result, "2×", beside <= 2 * alone
    result = "; ".join(f"{who} {counts[429]} of {counts.total()}" for who, counts in statuses.items())
    yield "requests that got 429", result, "only the flooder's", set(statuses["neighbour"]) == {200}


def main():
    parts = {part.__name__: part for part in (fleet, join, speed, neighbours)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen = [parts[name] for name in parser.parse_args().parts or parts]
    print(f"{hardware()}.\n\n| work | result | target | met |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
        release = install_release(Path(scratch, "release"), SECOND_COMMIT)
        build = [release.python, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(build, cwd=release.tree, check=True, capture_output=True)
        assert len(list(release.tree.glob("*/_kernels*.so"))) == 2, "the release's kernels were not built"
        for part in chosen:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                print_rows(part(Path(folder), release))


if __name__ == "__main__":
    main()
