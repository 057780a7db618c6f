"""How often the default gate refuses damaged submissions, and healthy ones: `python -m benchmarks.gate`."""

import argparse
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from benchmarks.gate_cases import DAMAGED, HEALTHY, Case
from checks.client import HttpEndpoint
from checks.stress.results import Verdict, all_results, bits_per_token
from checks.stress.runner import run_gate
from quantize.build import build
from submission.platform import Platform
from tests.serving.predictors import run_predictor

# The local target's gate is the hardest case: it sends the fewest requests, so chance matters most. Nothing is timed.
GATE = Platform().gate.model_copy(update={"pause": 0})


def download_checkpoint(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))


def run_gate_on_case(case: Case, scratch: Path, runs: int) -> Iterator[Verdict]:
    source, spec = download_checkpoint(case.repo), case.spec
    if case.damage:
        case.damage(source := shutil.copytree(source, scratch / "source"))
    build(str(source), str(scratch / "artifact"), case.profile)
    config = spec.model_dump(include={"formatter", "generation_params"})
    with run_predictor("--model", scratch / "artifact", **config) as server:
        endpoint = HttpEndpoint(f"{server.wait_until_ready().url}/v1/models/model:predict", None)
        for _ in range(runs):
            yield run_gate(endpoint, GATE, spec.generation_params)


def table_row(case: Case, outcomes: list[Verdict]) -> str:
    last = [verdict.attempts[-1] for verdict in outcomes]
    quality = next((attempt.quality for attempt in last if attempt.quality), None)
    perplexity = next((attempt.perplexity for attempt in last if attempt.perplexity), None)
    bits = quality and (quality.bits_per_byte if quality.fits else quality.plain)
    replies = [value for verdict in outcomes if (value := bits_per_token(all_results(verdict.attempts)))]
    causes = Counter(re.split("[:.]", attempt.problems[0])[0].lower() for attempt in last if attempt.problems)
    cells = (
        case.name,
        f"{perplexity:,.1f}" if perplexity else "",
        f"{bits:.2f}{'' if quality.fits else ' (text)'}" if bits else "",
        f"{min(replies):.1f} to {max(replies):.1f}" if replies else "",
        f"{causes.total()} of {len(outcomes)}" + "".join(f": {cause}" for cause, _ in causes.most_common(1)),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gate", description=__doc__)
    parser.add_argument("--sound-runs", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--damaged-runs", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="REGEX", help="the submissions whose names match")
    parser.add_argument("--verdicts", type=Path, metavar="FOLDER", help="keep every verdict there, with its replies")
    options = parser.parse_args()
    disable_progress_bars()
    for kind, cases, runs in (("damaged", DAMAGED, options.damaged_runs), ("sound", HEALTHY, options.sound_runs)):
        print(f"\n| {kind} | perplexity | bits a byte | bits a token of replies | refused |\n|---|---|---|---|---|")
        refusals = []
        for case in (case for case in cases if runs and re.search(options.only, case.name)):
            with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
                outcomes = list(run_gate_on_case(case, Path(scratch), runs))
            if options.verdicts:
                options.verdicts.mkdir(parents=True, exist_ok=True)
                lines = "".join(f"{verdict.model_dump_json()}\n" for verdict in outcomes)
                (options.verdicts / f"{kind} {case.name}.jsonl").write_text(lines)
            refusals.append([not verdict.passed for verdict in outcomes])
            print(table_row(case, outcomes), flush=True)
        always, ever = sum(map(all, refusals)), sum(map(any, refusals))
        print(f"\nOf {len(refusals)} {kind} submissions, {always} were refused in every run, and {ever} in any.")


if __name__ == "__main__":
    main()
