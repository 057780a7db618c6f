"""The regular expressions of adapter_config.json, matched in a child process with a limit on its time."""

import json
import signal
import subprocess
import sys
from pathlib import Path

from quantize.adapters.settings import Settings
from quantize.tensors import shown
from submission.errors import SlipwayError

CPU_SECONDS = 5.0

_WORKER = Path(__file__).with_name("pattern_worker.py")


def match_patterns(settings: Settings, questions: dict[str, list[str]], names: list[str]) -> dict[str, dict[str, int]]:
    """Return, for each key of the config in `questions`, what `pattern_worker` finds for its patterns."""
    asked = {key: patterns for key, patterns in questions.items() if patterns}
    found: dict[str, dict[str, int]] = {key: {} for key in questions}
    if not asked:
        return found
    job = json.dumps({"seconds": CPU_SECONDS, "questions": asked, "names": names}).encode()
    done = subprocess.run([sys.executable, "-I", "-S", _WORKER], input=job, capture_output=True)
    lines = done.stdout.split(b"\n")[:-1]
    for key, line in zip(asked, lines, strict=False):
        if isinstance(answer := json.loads(line), str):
            raise settings.refusal(f"has an invalid regular expression in {key} ({shown(answer)}). Correct it")
        found[key] = answer
    if len(lines) == len(asked):
        return found
    if done.returncode == -signal.SIGPROF:
        raise settings.refusal(
            f"has patterns in {list(asked)[len(lines)]} that take more than {CPU_SECONDS:g} seconds to match. "
            "Name the modules plainly"
        )
    raise SlipwayError(f"The process that matches the adapter's patterns ended with status {done.returncode}.")
