"""Matches the regular expressions of adapter_config.json in a child process with a CPU time limit."""

import json
import signal
import subprocess
import sys
from pathlib import Path

from quantize.adapters.config import AdapterConfig
from quantize.formats.tensors import brief
from submission.errors import SlipwayError

CPU_SECONDS = 5.0

_WORKER = Path(__file__).with_name("pattern_worker.py")


def match_patterns(
    settings: AdapterConfig, wanted: dict[str, list[str]], names: list[str]
) -> dict[str, dict[str, int]]:
    """Returns the matches that `pattern_worker` finds among `names`, for the patterns of each config key."""
    nonempty = {key: patterns for key, patterns in wanted.items() if patterns}
    found: dict[str, dict[str, int]] = {key: {} for key in wanted}
    if not nonempty:
        return found
    job = json.dumps({"seconds": CPU_SECONDS, "patterns": nonempty, "names": names}).encode()
    done = subprocess.run([sys.executable, "-I", "-S", _WORKER], input=job, capture_output=True)
    lines = done.stdout.split(b"\n")[:-1]
    for key, line in zip(nonempty, lines, strict=False):
        if isinstance(answer := json.loads(line), str):
            raise settings.refusal(f"has an invalid regular expression in {key} ({brief(answer)}). Correct it")
        found[key] = answer
    if len(lines) == len(nonempty):
        return found
    if done.returncode == -signal.SIGPROF:
        raise settings.refusal(
            f"has patterns in {list(nonempty)[len(lines)]} that take more than {CPU_SECONDS:g} seconds to match. "
            "Name the modules plainly"
        )
    raise SlipwayError(f"The process that matches the adapter's patterns ended with status {done.returncode}.")
