import os
import subprocess
import sys

from targets import tools
from targets.tools import find_tool


def test_a_program_on_the_path_comes_first(tmp_path, monkeypatch):
    (tmp_path / "pulumi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_tool("pulumi") == tmp_path / "pulumi"


def test_concurrent_runs_fetch_once_and_over_an_unfinished_fetch(tmp_path):
    unfinished = tmp_path / "tools" / "pulumi-core" / "bin"
    unfinished.mkdir(parents=True)
    (unfinished / "pulumi").write_text("cut short")
    command = [sys.executable, "-c", "from targets.tools import find_tool; print(find_tool('pulumi'))"]
    environment = {**os.environ, "SLIPWAY_CACHE": str(tmp_path), "PATH": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    results = [run.communicate() for run in [subprocess.Popen(command, env=environment, **pipes) for _ in range(3)]]
    assert {found.strip() for found, _ in results} == {str(unfinished / "pulumi")}
    assert sum("Fetching" in said for _, said in results) == 1
    assert subprocess.check_output([unfinished / "pulumi", "version"], text=True).strip().lstrip("v") == "3.125.0"
    assert not list(unfinished.glob("python*"))


def test_another_release_in_the_cache_is_not_taken(tmp_path, monkeypatch):
    fetched, prefix = [], tmp_path / "tools" / "pulumi-core"
    (prefix / "conda-meta").mkdir(parents=True)
    monkeypatch.setenv("SLIPWAY_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tools, "_fetch", lambda *_: fetched.append(version))
    for version in ("3.12.0", "3.125.0"):
        for name in (".finished", *(f"conda-meta/pulumi-{part}-{version}-h0.json" for part in ("core", "sdk-python"))):
            (prefix / name).touch()
        find_tool("pulumi")
    assert fetched == ["3.12.0"]
