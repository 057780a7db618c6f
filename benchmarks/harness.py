"""lm-evaluation-harness on a small local task, through the predictor and through transformers.

`python -m benchmarks.harness [--vllm]`. It fails if a metric differs. The questions are model-written.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import SMALL, download
from benchmarks.peers import peers_python
from quantize.build import build
from tests.serving.predictors import REAL_VLLM, run_predictor

# The correct answer comes first.
QUESTIONS = {
    "The capital of France is": ("Paris", "Rome", "Berlin"),
    "Water freezes at zero degrees": ("Celsius", "Fahrenheit", "of freedom"),
    "A spider has": ("eight legs", "six legs", "two wings"),
    "Seven times eight is": ("fifty-six", "forty-two", "sixty-four"),
    "The opposite of hot is": ("cold", "warm", "loud"),
    "Bees make": ("honey", "silk", "milk"),
    "The longest river of South America is the": ("Amazon", "Nile", "Danube"),
    "In Japanese, one thanks with": ("ありがとう", "さようなら", "merci"),
    "The planet nearest to the sun is": ("Mercury", "Mars", "Earth"),
    "A hexagon has": ("six sides", "five sides", "eight sides"),
    "def square(x):\n    return x": ("* x", "+ 2", "// 0"),
    "The chemical symbol of potassium is": ("K", "P", "Po"),
}
_METRICS = {
    "multiple_choice": ("acc", "acc_norm"),
    "loglikelihood": ("perplexity", "acc"),
    "loglikelihood_rolling": ("bits_per_byte",),
}
_TOLERANCE = 1e-4


def write_tasks(folder):
    rows = [
        {"question": text, "choices": choices, "text": f"{text} {choices[0]}"} for text, choices in QUESTIONS.items()
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    targets = {"multiple_choice": 0, "loglikelihood": " {{choices[0]}}", "loglikelihood_rolling": "text"}
    for kind, metrics in _METRICS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "test_split": "test"}
        task |= {"dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
        task |= {"doc_to_text": "" if kind.endswith("rolling") else "question", "doc_to_target": targets[kind]}
        task |= {"doc_to_choice": "choices"} if kind == "multiple_choice" else {}
        (folder / f"{kind}.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": name} for name in metrics]}))


def run_harness(folder, model, arguments):
    output = folder / model
    command = [peers_python(), "-P", "-m", "lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", ",".join(_METRICS), "--include_path", folder, "--output_path", output, "--batch_size", "4"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | offline)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    results = json.loads(next(output.rglob("results*.json")).read_text())["results"]
    return {f"{kind}: {name}": results[kind][f"{name},none"] for kind, names in _METRICS.items() for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="store_true", help="on vLLM (run tests/serving/install_vllm.sh first)")
    serving = {"engine": "vllm", "vllm": {"python": REAL_VLLM}} if parser.parse_args().vllm else {}
    source = download(SMALL)
    with tempfile.TemporaryDirectory(prefix="slipway-bench-") as scratch:
        folder = Path(scratch)
        write_tasks(folder)
        build(str(source), str(folder / "artifact"), "none")
        with run_predictor("--model", folder / "artifact", serving=serving) as server:
            address = f"base_url={server.wait_until_ready().url}/v1/completions"
            ours = run_harness(folder, "local-completions", f"model=model,{address},tokenizer={source},max_length=1024")
        theirs = run_harness(folder, "hf", f"pretrained={source},dtype=float32,max_length=1024")
    print(f"| {SMALL}, unquantized | the predictor | transformers |\n|---|---|---|")
    for name, value in ours.items():
        print(f"| {name} | {value:.5f} | {theirs[name]:.5f} |")
    if any(abs(value - theirs[name]) > _TOLERANCE * theirs[name] for name, value in ours.items()):
        sys.exit("The metrics differ.")


if __name__ == "__main__":
    main()
