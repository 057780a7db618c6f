"""Slipway as a user has it: the real command and plain `pulumi`, with a home of their own."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import requests
import yaml

from stack_state.home import Home
from storage.folder_store import FolderStore
from storage.store import open_store
from targets import processes
from targets.local.s3_server import S3Server
from targets.tools import cache_folder
from tests.support.gates import TINY_GATE
from tests.support.minio import wait_until

ROOT = Path(__file__).parents[2]
QUICK = {"best_of": 2, "max_input_tokens": 64, "max_output_tokens": 8}
CONVERSATION = {
    "memory": "Bot is friendly.",
    "prompt": "",
    "chat_history": [{"sender": "User", "message": "What is the capital of France?"}],
    "bot_name": "Bot",
    "user_name": "User",
}
# Patterns for the command lines of processes.
PREDICTOR, ENGINE = "-m serving --(engine|model)", "-m serving --as-engine"
_USERS_LOGIN = ("PULUMI_BACKEND_URL", "PULUMI_ACCESS_TOKEN", "PULUMI_CREDENTIALS_PATH", "PULUMI_CONFIG")
# Pulumi 3.125 fails with 255, and later releases with 1.
PULUMI_FAILED = (255, 1)
# After a failed resource, later releases interrupt the program, as they would any.
_INTERRUPTED = re.compile(
    r"Traceback(?:(?!Traceback).)*?^\s*(KeyboardInterrupt|asyncio\S*CancelledError)\s*$", re.S | re.M
)
_STAND_IN = "import pathlib, runpy\nrunpy.run_path({script!r})['main'](pathlib.Path(__file__).parent)\n"


def ask(url, session=requests, **options):
    return session.post(url, json={"instances": [CONVERSATION]}, timeout=300, **options)


class Slipway:
    # Seconds for one command.
    patience = 800

    def __init__(self, folder, **environment):
        self.folder = Path(folder).resolve()
        self.home = Home(self.folder / "home")
        self.command = Path(sys.executable).with_name("slipway")
        self.platform_file = self.folder / "platform.yaml"
        # Preflight's memory is the test's own, while the fetched tools are shared.
        self.cache = self.folder / "cache"
        for each in (self.cache, cache_folder() / "tools"):
            each.mkdir(parents=True, exist_ok=True)
        if not (self.cache / "tools").exists():
            (self.cache / "tools").symlink_to(cache_folder() / "tools")
        own = {"SLIPWAY_HOME": str(self.home.root), "SLIPWAY_CACHE": str(self.cache)}
        own["PULUMI_HOME"] = str(self.folder / "pulumi")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_LOGIN)}
        self.environment = {**inherited, **own, **environment}
        self.platform()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reboot()

    def platform(self, **settings):
        self.platform_file.write_text(yaml.safe_dump({"gate": TINY_GATE, **settings}))
        self.environment["SLIPWAY_PLATFORM"] = str(self.platform_file)

    def submission(self, model_repo, name="m_v1", generation_params=(), **fields):
        path = self.folder / f"{name or 'unnamed'}.yaml"
        spec = {"model_repo": str(model_repo), "submission_id": name, **fields}
        path.write_text(yaml.safe_dump({**spec, "generation_params": {**QUICK, **dict(generation_params)}}))
        return path

    def channel(self, name="prod", replicas=None, arena=None, **traffic):
        path, more = self.folder / f"{name}.yaml", {} if arena is None else {"arena": arena}
        path.write_text(yaml.safe_dump({"channel": name, "traffic": traffic, "replicas": replicas, **more}))
        return path

    def stand_in_predictor(self, behaviour="healthy", hold=""):
        """From now on `python -m serving` starts the stand-in, which is quick and can misbehave or be held."""
        package = self.folder / "stand-in" / "serving"
        script = ROOT / "tests" / "support" / "held_predictor.py"
        files = {"__init__.py": "", "__main__.py": _STAND_IN.format(script=str(script))}
        for name, text in {**files, "behaviour": behaviour, "hold": hold}.items():
            FolderStore(package).put(name, text.encode())
        (package / "held").unlink(missing_ok=True)
        self.environment["PYTHONPATH"] = str(package.parent)

    def predictor_is_held(self):
        return (self.folder / "stand-in" / "serving" / "held").exists()

    def forget_preflight(self):
        FolderStore(self.cache / "preflight").clear()

    def reboot(self):
        """What a reboot does to the processes."""
        doomed = self.processes()
        for process in list(doomed):
            with suppress(psutil.NoSuchProcess):  # vLLM's workers overwrite their environment
                doomed += process.children()
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(map(processes.is_alive, doomed)))

    def s3(self):
        return S3Server(self.home).ensure()

    def start(self, *arguments):
        return self._start([self.command, *arguments], self.folder, self.environment)

    def run(self, *arguments, code=0):
        return finish(self.start(*arguments), code, self.patience)

    def json(self, *arguments, code=0):
        return json.loads(self.run(*arguments, "--json", code=code).stdout)

    def start_pulumi(self, *arguments):
        """Plain `pulumi` after `eval "$(slipway env)"`, on the project's own `Pulumi.yaml` and `__main__.py`."""
        project = self.folder / "project"
        if not project.exists():
            project.mkdir()
            for name in ("Pulumi.yaml", "__main__.py"):
                (project / name).write_bytes((ROOT / name).read_bytes())
            self._exports = self.run("env").stdout
        script = f'{self._exports}\nexec pulumi --non-interactive --color never "$@"'
        return self._start(["sh", "-c", script, "pulumi", *arguments], project, self.environment)

    def pulumi(self, *arguments, code=0):
        return finish(self.start_pulumi(*arguments), code)

    def _start(self, command, folder, environment):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [str(word) for word in command]
        return subprocess.Popen(command, cwd=folder, env=environment, text=True, start_new_session=True, **streams)

    def processes(self, pattern=""):
        """Every process that has this home, whether or not Slipway knows of it."""
        found = []
        for process in psutil.process_iter():
            try:
                marks = (process.environ().get(name, "") for name in ("SLIPWAY_HOME", processes.TAG_VARIABLE))
                mine = any(Path(mark).is_relative_to(self.home.root) for mark in marks)
                if mine and re.search(pattern, " ".join(process.cmdline())) and processes.is_alive(process):
                    found.append(process)
            except (psutil.Error, OSError):
                continue
        return found

    def bucket(self, name="slipway-models", access=None):
        return open_store(f"s3://{name}", access or self.s3())

    def assert_nothing_left(self, access=None):
        """No process, folder, object or unfinished upload. `access` names an S3 other than the built-in one."""
        assert not (left := [process.cmdline() for process in self.processes()]), left
        for folder in (self.home.stacks, self.home.engines, self.home.pool, self.home.leases):
            assert list(folder.glob("*")) == []
        try:
            for name in ("slipway-models", "slipway-rewards") if access or (self.home.s3 / "data").exists() else ():
                assert list(self.bucket(name, access).entries()) == []
                assert self.bucket(name, access).uploads() == []
            assert list(self.home.s3.glob("data/.minio.sys/multipart/*/*")) == []
        finally:
            S3Server(self.home).stop_if_unused()


def finish(process, code=0, seconds=800):
    """`code` may be several, and None accepts any. No output may hold a traceback."""
    stdout, stderr = process.communicate(timeout=seconds)
    result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    result.text = stdout + stderr
    expected = code if isinstance(code, tuple) else (code,)
    assert code is None or process.returncode in expected, (
        f"{process.args} exited with {process.returncode}:\n{result.text}"
    )
    assert code is None or "Traceback" not in _INTERRUPTED.sub("", result.text), result.text
    return result
