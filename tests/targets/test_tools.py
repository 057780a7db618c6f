import os
import subprocess
import sys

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
    assert subprocess.check_output([unfinished / "pulumi", "version"], text=True).lstrip("v").startswith("3.")
    assert not list(unfinished.glob("python*"))
