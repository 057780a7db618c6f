"""The predictor's speed through HTTP, against transformers' `generate`: `python -m benchmarks.predictor`."""

import argparse
import io
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
import torch
import transformers

from benchmarks.common import LARGE, SMALL, download, hardware
from benchmarks.llama_cpp import llama_cpp_seconds
from benchmarks.predictor_quality import PROSE, REWARD_EXAMPLE, memory_growth, reward_gain, top1_agreement
from quantize.build import build
from tests.serving.predictors import REAL_VLLM, RunningPredictor, run_predictor
from tests.support.checkpoints import tiny_checkpoint

TOKENS_IN, CANDIDATES, TOKENS_OUT = 512, 8, 64
PARAMS = {"max_input_tokens": TOKENS_IN, "best_of": CANDIDATES, "max_output_tokens": TOKENS_OUT, "stopping_words": []}
PARTS = ("speed", "torch", "agreement", "memory", "reward")

Row = tuple[str, str, str]


@dataclass(frozen=True)
class Timing:
    total: float
    prefill: float
    decode: float

    def __str__(self) -> str:
        return f"{self.total:.2f} s (prefill {self.prefill:.2f}, decode {self.decode:.2f})"


def passage(number: int) -> str:
    """Returns a text that is longer than the window and, once truncated, shares no prefix with the others."""
    return PROSE[number * 1013 :][:5000]


def time_request(server: RunningPredictor, instance: object, **parameters: object) -> tuple[Timing, dict[str, int]]:
    began = time.perf_counter()
    response = server.predict(instance, ignore_eos=True, candidates=True, **parameters)
    total = time.perf_counter() - began
    response.raise_for_status()
    stages = {
        name: float(ms) / 1000 for name, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["Server-Timing"])
    }
    return Timing(total, stages["prefill"], stages["decode"]), response.json()["predictions"][0]["usage"]


def time_full_request(server: RunningPredictor, runs: int) -> Timing:
    """Returns the median timing of full-size requests whose prompts are not in the prefix cache."""
    timings = []
    for number in range(runs):
        timing, usage = time_request(server, passage(number))
        assert TOKENS_IN - usage["prompt_tokens"] in (0, 1, 2), usage
        assert usage["completion_tokens"] == CANDIDATES * TOKENS_OUT, usage
        timings.append(timing)
    return sorted(timings, key=lambda timing: timing.total)[runs // 2]


def time_next_turn(server: RunningPredictor, runs: int) -> tuple[float, float, int]:
    """Returns the prefill seconds of a turn without and with its history cached, and the prompt's tokens."""
    cold, warm = [], []
    for number in range(runs):
        messages = [passage(10 + number)[n * 110 :][:110] for n in range(13)]
        history = [{"sender": ("User", "Bot")[n % 2], "message": text} for n, text in enumerate(messages)]
        timing, usage = time_request(server, {"memory": f"{number} new", "chat_history": history}, max_tokens=1)
        assert usage["prompt_tokens"] < TOKENS_IN, usage
        cold.append(timing.prefill)
        time_request(server, {"memory": f"{number} known", "chat_history": history[:-2]}, max_tokens=1)
        timing, _ = time_request(server, {"memory": f"{number} known", "chat_history": history}, max_tokens=1)
        warm.append(timing.prefill)
    return median(cold), median(warm), usage["prompt_tokens"]


def transformers_seconds(source: Path, runs: int) -> float:
    """Returns the fastest of `runs` on the original checkpoint, in this process and so without HTTP."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(source).encode(passage(0))[-TOKENS_IN:]])

    def generate(prompt: torch.Tensor, tokens: int) -> float:
        began = time.perf_counter()
        options = {"do_sample": True, "top_k": 40, "num_return_sequences": CANDIDATES}
        output = model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)
        assert output.shape == (CANDIDATES, prompt.shape[1] + tokens)
        return time.perf_counter() - began

    generate(ids[:, :8], 2)
    return min(generate(ids, TOKENS_OUT) for _ in range(runs))


class PredictorBenchmark:
    def __init__(self, scratch: Path, repo: str, llama_cpp: Path | None) -> None:
        self.scratch, self.large, self.llama_cpp = scratch, repo == LARGE, llama_cpp
        self.source = download(repo)
        self.transformers_time: float | None = None

    def artifact(self, profile: str = "w8a16", source: object = None, role: str = "model") -> Path:
        folder = self.scratch / f"{Path(str(source or 'chat')).name}-{profile}-artifact"
        build(str(source or self.source), str(folder), profile, role=role)
        return folder

    def with_speedup(self, timing: Timing) -> str:
        return f"{timing}: **{self.transformers_time / timing.total:.1f}×**" if self.transformers_time else str(timing)

    def transformers(self) -> Iterator[Row]:
        self.transformers_time = transformers_seconds(self.source, 1 if self.large else 2)
        yield "transformers' `generate`, fp32", f"{self.transformers_time:.1f} s", ""

    def speed(self) -> Iterator[Row]:
        artifact, began = self.artifact(), time.perf_counter()
        with run_predictor("--model", artifact, generation_params=PARAMS) as server:
            engine = re.search(r"\((.*)\)", server.wait_until_ready().log)[1]
            yield "from start to ready", f"{time.perf_counter() - began:.1f} s", ""
            timing = time_full_request(server, 3 if self.large else 5)
            yield f"embedded, w8a16, {engine}", self.with_speedup(timing), "" if self.large else "4×; the goal is 6×"
            yield "its resident memory", f"{psutil.Process(server.process.pid).memory_info().rss / 2**20:,.0f} MiB", ""
            cold, warm, tokens = time_next_turn(server, 1 if self.large else 3)
        result = f"{warm * 1000:.0f} ms against {cold * 1000:.0f} ms: **{cold / warm:.1f}×**"
        yield f"prefill of a next turn ({tokens} tokens, two new messages)", result, "3×"
        if self.llama_cpp:
            work = (TOKENS_IN, CANDIDATES, TOKENS_OUT)
            stages = llama_cpp_seconds(self.llama_cpp, self.source, self.scratch, work, 3 if self.large else 5)
            result = f"{Timing(sum(stages), *stages)}; Slipway is **{sum(stages) / timing.total:.1f}×** as fast"
            yield "llama.cpp, Q8_0, with a shared prompt", result, "2×"

    def torch(self) -> Iterator[Row]:
        serving = {"embedded": {"kernels": False}}
        with run_predictor("--model", self.artifact(), generation_params=PARAMS, serving=serving) as server:
            timing = time_full_request(server.wait_until_ready(), 3)
        yield "embedded, w8a16, torch (no compiler)", self.with_speedup(timing), ""

    def vllm(self) -> Iterator[Row]:
        serving = {"engine": "vllm", "vllm": {"python": REAL_VLLM}}
        with run_predictor("--model", self.artifact("w8a8"), generation_params=PARAMS, serving=serving) as server:
            timing = time_full_request(server.wait_until_ready(), 1 if self.large else 3)
        yield "vLLM on the CPU, w8a8, eager", self.with_speedup(timing), ""

    def agreement(self) -> Iterator[Row]:
        for profile in ("w8a16", "w4a16"):
            with redirect_stderr(io.StringIO()):  # compressed-tensors draws progress bars
                share, tokens = top1_agreement(self.artifact(profile))
            yield f"top-1 agreement with transformers, {profile}", f"**{share:.2%}** of {tokens:,} tokens", "99%"

    def memory(self) -> Iterator[Row]:
        sizes = memory_growth(self.artifact(source=tiny_checkpoint(self.scratch / "tiny")))
        result = f"{', '.join(f'{size:.1f}' for size in sizes)} MiB: **{sizes[-1] - sizes[0]:+.1f} MiB**"
        result += f", {sizes[-1] - sizes[2]:+.1f} over the second half"
        yield "memory of a tiny model after 0, 500 … 2,000 requests", result, "no growth"

    def reward(self) -> Iterator[Row]:
        reward = self.artifact("none", REWARD_EXAMPLE["reward_repo"], "reward")
        one, eight, won, count = reward_gain(self.artifact(), reward)
        result = f"**{eight:.3f}** against {one:.3f}; higher in {won} of {count} conversations"
        yield "SST-2 score of best-of-8 against best-of-1", result, "higher"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictor", description=__doc__)
    parser.add_argument(
        "--vllm", action="store_true", help="time vLLM instead (run tests/serving/install_vllm.sh first)"
    )
    parser.add_argument("--large", action="store_true", help="time the 1.7B model instead")
    parser.add_argument(
        "--no-peer", action="store_true", help="leave out transformers, which takes minutes with --large"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, help="run only these parts")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="a checkout, built for this processor")
    options = parser.parse_args()
    parts = options.only or (["vllm"] if options.vllm else ["speed"] if options.large else PARTS)
    if not options.no_peer and {"speed", "torch", "vllm"} & set(parts):
        parts = ["transformers", *parts]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repo = LARGE if options.large else SMALL
    machine = f"{hardware()}, {torch.backends.cpu.get_cpu_capability()}; load {psutil.getloadavg()[0]:.1f} at the start"
    print(f"{repo}, {TOKENS_IN} tokens in, {CANDIDATES} × {TOKENS_OUT} out. {machine}.\n")
    with tempfile.TemporaryDirectory(prefix="slipway-bench-") as scratch:
        bench = PredictorBenchmark(Path(scratch), repo, options.llama_cpp)
        print("| work | result | target |\n|---|---|---|")
        for part in parts:
            for row in getattr(bench, part)():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
