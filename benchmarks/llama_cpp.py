"""llama.cpp's time for a best-of-N request at Q8_0, from its own benchmark, which has no sampling and no HTTP."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import median

from serving.engines.hardware import usable_cores


def llama_cpp_seconds(
    folder: Path, source: Path, scratch: Path, work: tuple[int, int, int], runs: int
) -> tuple[float, float]:
    """Returns prefill and decode seconds at its fastest settings. `folder` is a checkout that is built in `build/`."""
    model, (tokens_in, candidates, tokens_out) = scratch / "model.gguf", work
    convert = [sys.executable, folder / "convert_hf_to_gguf.py", source, "--outtype", "q8_0", "--outfile", model]
    subprocess.run(convert, check=True, capture_output=True)

    def measure(attention: str, is_unified: bool, count: int) -> tuple[float, float]:
        command = [folder / "build/bin/llama-batched-bench", "-m", model, "-t", usable_cores(), "-fa", attention]
        command += ["-c", 2 * (tokens_in + tokens_out) * (1 if is_unified else candidates), *["-kvu"] * is_unified]
        command += ["-npp", ",".join([str(tokens_in)] * count), "-ntg", tokens_out, "-npl", candidates, "-pps"]
        command += ["--output-format", "jsonl"]
        output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
        rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return median(row["t_pp"] for row in rows), median(row["t_tg"] for row in rows)

    best = min(product(("on", "off"), (True, False)), key=lambda settings: sum(measure(*settings, 1)))
    return measure(*best, runs)
