"""Start-up and throughput on vLLM, beside bare `vllm serve` in one run: `make bench-gpu`.

It needs a GPU of 40 GiB, vLLM in this environment, and 50 GB of disk. With `--cpu` it runs a small model on the CPU
build that `make test-vllm` installs, which checks the benchmark and times everything but the GPU's own work.
"""

import argparse
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import requests

from benchmarks import gpu_setup as setup
from benchmarks.common import LARGE, SMALL, Row, hardware, print_rows
from benchmarks.gpu_setup import Scale
from benchmarks.predictor_quality import PROSE
from submission.assignment import STATE_PATH, EngineState
from submission.gpus import nvidia_gpus
from tests.serving.engines import assign, joining
from tests.serving.predictors import RunningPredictor
from tests.support.minio import wait_until

PARTS = ("start", "throughput", "profiles")
_PASSAGES, _PASSAGE_CHARACTERS, _TOP_TOKENS = 8, 4000, 100


def state_of(engine: RunningPredictor) -> EngineState:
    return EngineState.model_validate_json(engine.get(STATE_PATH).content)


def reassign(engine: RunningPredictor, folder: Path, model: Path, name: str | None) -> None:
    given = json.loads(assign(folder / "server", model, engine=name).read_text())["id"]
    wait_until(lambda: state_of(engine).assignment == given, 1800)


def start(scale: Scale, folder: Path, first: Path) -> Iterator[Row]:
    """Times each from a finished artifact, so the imports that `up` hides behind the build count too."""
    source = setup.generated_model(folder / "second-source", scale, seed=1)
    second = setup.artifact_of(source, folder / "second", scale.profiles[0])
    shutil.rmtree(source)
    began = time.perf_counter()
    with setup.bare_vllm(scale, first, folder / "bare"):
        bare = time.perf_counter() - began

    def row(work: str, engine: RunningPredictor, kind: str, target: float | None) -> Row:
        seconds, state = time.perf_counter() - began, state_of(engine)
        assert state.start == kind, engine.log
        phases = ", ".join(f"{phase.name} {phase.seconds:.1f}" for phase in state.phases)
        result = f"{seconds:.1f} s, {seconds / bare:.2f}× bare vLLM's {bare:.1f} s ({phases})"
        return work, result, f"at most {target}×" if target else "none", seconds <= (target or math.inf) * bare

    began = time.perf_counter()
    with setup.engine(scale, folder, first) as engine:
        yield row("the first model of a shape", engine, "cold", None)
    began = time.perf_counter()
    with setup.engine(scale, folder, second) as engine:
        yield row("a second model of the shape", engine, "cached", 0.4)
        reassign(engine, folder, second, None)
        began = time.perf_counter()
        reassign(engine, folder, first, "next")
        yield row("the same with a spare", engine, "swapped", 0.1)
    shutil.rmtree(second)


def throughput(scale: Scale, folder: Path, model: Path) -> Iterator[Row]:
    with setup.bare_vllm(scale, model, folder / "bare") as url:
        bare = setup.bare_throughput(url, scale).per_second
    for reward, target in ((None, 0.95), (setup.generated_reward(folder / "reward", scale), 0.85)):
        with setup.engine(scale, folder, model, reward) as engine:
            ours = setup.slipway_throughput(engine, scale).per_second
        result = f"{ours:.2f} a second, {ours / bare:.0%} of bare vLLM's {bare:.2f}"
        yield (
            f"requests with {'a' if reward else 'no'} reward model",
            result,
            f"at least {target:.0%}",
            ours >= target * bare,
        )


def top_logprobs(scale: Scale, folder: Path, profile: str) -> list[dict[str, float]]:
    """Returns a real model's likeliest tokens at each position of some prose, as vLLM computes them."""
    artifact = setup.artifact_of(SMALL if scale is setup.ON_A_CPU else LARGE, folder / "real", profile)
    with setup.engine(scale, folder, artifact) as engine, joining(engine, "benchmark") as predictor:
        url = f"{predictor.wait_until_ready().url}/v1/models/model:score"
        texts = (PROSE[number * _PASSAGE_CHARACTERS :][:_PASSAGE_CHARACTERS] for number in range(_PASSAGES))
        replies = [requests.post(url, json={"text": text, "top_logprobs": _TOP_TOKENS}, timeout=600) for text in texts]
    shutil.rmtree(artifact)
    return [position for reply in replies for position in reply.json()["top_logprobs"]]


def divergence(exact: dict[str, float], other: dict[str, float]) -> float:
    """Returns the KL divergence over the tokens that both list, with all the rest as one."""
    pairs = [(math.exp(exact[token]), math.exp(other[token])) for token in exact.keys() & other.keys()]
    rest = tuple(max(1 - sum(side), 1e-9) for side in zip(*pairs, strict=True))
    return sum(p * math.log(p / q) for p, q in (*pairs, rest))


def profiles(scale: Scale, folder: Path, source: Path) -> None:
    """Prints the sweep from which a platform's profile, `--max-num-seqs` and `serving.vllm.concurrency` are chosen."""
    print(
        "\n| profile | KL from `none` | same first choice | --max-num-seqs | clients | a second | p50 |\n"
        + "|---" * 7
        + "|"
    )
    exact = top_logprobs(scale, folder, "none")
    for profile in scale.profiles:
        pairs = list(zip(exact, exact if profile == "none" else top_logprobs(scale, folder, profile), strict=True))
        agreement = fmean(max(one, key=one.get) == max(other, key=other.get) for one, other in pairs)
        quality = f"{fmean(divergence(*pair) for pair in pairs):.5f} | {agreement:.1%}"
        artifact = setup.artifact_of(source, folder / "swept", profile)
        for sequences in (256,) if scale is setup.ON_A_CPU else (256, 512, 1024):
            with setup.engine(scale, folder, artifact, sequences=sequences) as engine:
                for clients in sorted({1, scale.clients * sequences // 512, scale.clients * sequences // 256}):
                    speed = setup.slipway_throughput(engine, scale, clients)
                    figures = f"{sequences} | {clients} | {speed.per_second:.2f} | {speed.median_seconds:.2f} s"
                    print(f"| {profile} | {quality} | {figures} |", flush=True)
        shutil.rmtree(artifact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    scale, parts = setup.ON_A_CPU if options.cpu else setup.ON_A_GPU, options.parts or PARTS
    if not (options.cpu or nvidia_gpus()):
        parser.error("nvidia-smi finds no GPU. Use --cpu for a run without one.")
    if options.cpu:  # a worker that is spawned gets one thread, and one that is forked would otherwise get more
        os.environ["OMP_NUM_THREADS"] = "1"
    print(", ".join([hardware(), *(gpu.name for gpu in nvidia_gpus() if not options.cpu)]))
    print("\n| work | result | target | met |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = setup.generated_model(folder / "source", scale, seed=0)
        model = setup.artifact_of(source, folder / "first", scale.profiles[0])
        for part in (start, throughput):
            print_rows(part(scale, folder, model) if part.__name__ in parts else ())
        shutil.rmtree(model)
        if "profiles" in parts:
            profiles(scale, folder, source)


if __name__ == "__main__":
    main()
