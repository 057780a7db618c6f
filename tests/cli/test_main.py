import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from cli.commands.doctor import _check_hub
from cli.main import app
from cli.output.console import escape_controls
from submission.errors import SlipwayError
from tests.support.hub import TOKEN, running_hub
from tests.support.slipway import Slipway


def loaded_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def test_help_loads_neither_torch_nor_pulumi():
    assert not {"torch", "pulumi", "boto3", "transformers"} & loaded_by("from cli.main import app; app(['--help'])")


def test_the_program_and_its_providers_load_no_torch():
    modules = "components.program, components.providers.lifecycle"
    modules += ", components.local.target, components.kubernetes.target"
    assert not {"torch", "transformers"} & loaded_by(f"import {modules}")


@pytest.mark.parametrize("command", [[], ["up"], ["destroy"], ["platform"], ["platform", "up"]], ids=str)
def test_help_shows_no_value_for_a_flag(command):
    text = CliRunner().invoke(app, [*command, "--help"]).stdout
    assert "--help" in text and "bool" not in text


def test_version_and_completion():
    assert CliRunner().invoke(app, ["--version"]).stdout.startswith("slipway 0.")
    typed = {"_SLIPWAY_COMPLETE": "complete_bash", "COMP_WORDS": "slipway des", "COMP_CWORD": "1"}
    assert CliRunner().invoke(app, [], env=typed, prog_name="slipway").stdout.split() == ["destroy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "absent.yaml"], "Cannot read"),
        (["up", "absent.yaml"], "Cannot read"),
        (["up", "."], "holds no submission file"),
        (["submit", "absent.yaml"], "Cannot read"),
        (["destroy"], "Name the submissions"),
        (["destroy", "--older-than", "3"], "a number and a unit"),
        (["destroy", "../../x"], "not a submission id"),
        (["destroy", "platform"], "platform's own stack"),
        (["status", "nobody_v1"], "There is no submission"),
        (["redeploy", "nobody_v1"], "There is no submission"),
        (["ls", "--platform", "absent.yaml"], "Cannot read"),
    ],
)
def test_bad_input_is_exit_2_and_one_json_document(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, [*arguments, "--json"])
    assert result.exit_code == 2, result.output
    assert cause in json.loads(result.stdout)["error"]
    assert cause in result.stderr


def test_outsiders_text_cannot_drive_the_terminal():
    assert escape_controls("a\x1b[2Jb\r\n猫") == "a\\x1b[2Jb\\r\n猫"


def test_doctor_names_what_is_wrong(tmp_path):
    with running_hub() as hub, Slipway(tmp_path, HF_ENDPOINT=hub.url) as slipway:
        hub.down = True
        results = {result["check"]: result for result in slipway.json("doctor", code=1)}
        assert [name for name, result in results.items() if not result["ok"]] == ["hub"]
        assert "HF_ENDPOINT" in results["hub"]["detail"]
        slipway.assert_nothing_left()


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_doctor_blames_the_token_only_if_the_hub_refuses_it(status, monkeypatch):
    with running_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        hub.fail(status, "whoami")
        with pytest.raises(SlipwayError, match=f"HTTP {status}") as failure:
            _check_hub()
    assert ("HF_TOKEN" in str(failure.value)) == (status in (401, 403))


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_bars(no_color):
    script = """
import time
from cli.output.progress import open_display
from components.progress import Message
with open_display() as display:
    display.show("", Message(kind="progress", stage="build model", text="[red]5 MB", fraction=0.5))
    time.sleep(0.5)
    display.show("", Message(kind="done", stage="build model", text="1.0 s"))
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color, "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert all(text in shown.decode() for text in ("━", "[red]5 MB", "✓ build model (1.0 s)"))
    assert (b"\x1b[32m" in shown) == (not no_color)
