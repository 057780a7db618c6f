"""A stand-in for a GitHub runner. It runs a workflow's own `run` steps, in a fresh clone, with a fresh home.

What it cannot do is given to it instead: Slipway is installed, the role's keys are passed in, there is no cluster to
reach, and `gh` is a script that records its arguments.
"""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.cli.repository import git

WORKFLOWS = Path(__file__).parents[2] / "examples" / "workflows"
_GIVEN = ("Install Slipway", "Reach the cluster")
_GH = """#!/bin/sh
echo "$@" >> "$RUNNER_TEMP/gh.log"
if [ "$1" = run ] && [ -n "$LAST_GOOD_RUN" ]; then echo "$LAST_GOOD_RUN"; fi
if [ "$1" = api ]; then echo 7; fi
"""


class Run:
    def __init__(self, workflow, repository, folder, environment, trusted=True):
        self.temp, checkout = folder / "temp", folder / "checkout"
        self.temp.mkdir(parents=True)
        (self.temp / "gh").write_text(_GH)
        (self.temp / "gh").chmod(0o755)
        document = yaml.safe_load((WORKFLOWS / workflow).read_text())
        [job] = document["jobs"].values()
        depth = job["steps"][0]["with"].get("fetch-depth", 1)
        git(folder, "clone", *([f"--depth={depth}"] if depth else []), f"file://{repository}", checkout)
        variables = {
            **environment,
            **document["env"],
            "PATH": os.pathsep.join([str(self.temp), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "RUNNER_TEMP": str(self.temp),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary.md"),
            "NUMBER": "7",
        }
        self.codes, self.log = {}, ""
        for step in job["steps"]:
            condition = step.get("if", "")
            is_due = (trusted or "TRUSTED" not in condition) and (self.passed or "!cancelled()" in condition)
            if is_due and "run" in step and step["name"] not in _GIVEN:
                self._step(step, checkout, variables)
        assert git(checkout, "status", "--porcelain") == ""
        assert "Traceback" not in self.log, self.log

    def _step(self, step, checkout, variables):
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(command, cwd=checkout, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        self.codes[step["name"]] = done.returncode
        self.log += (done.stdout + done.stderr).decode()

    @property
    def passed(self):
        return not any(self.codes.values())

    @property
    def summary(self):
        return (self.temp / "summary.md").read_text()

    @property
    def gh_calls(self):
        return (self.temp / "gh.log").read_text().splitlines() if (self.temp / "gh.log").exists() else []
