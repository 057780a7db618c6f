"""The wheel, in a new environment outside the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.slipway import PREDICTOR

_NOT_SOURCE = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")


@pytest.mark.slow
def test_init_up_chat_and_destroy_from_the_wheel(slipway, root, tmp_path):
    source = shutil.copytree(root, tmp_path / "source", ignore=_NOT_SOURCE)
    # Through the source distribution, so that a file missing from either shows.
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.startswith(("tests/", "benchmarks/"))]

    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    # It borrows the dependencies. Their folder's own .pth files are not read, so the checkout is out of reach.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = environment / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", wheel], check=True)
    slipway.command = environment / "bin" / "slipway"

    slipway.run("init", "acme/tiny", "--output", "tiny.yaml")
    name = slipway.json("up", "tiny.yaml")["submission_id"]
    assert slipway.processes(PREDICTOR)[0].cmdline()[0].startswith(str(environment))
    chat = subprocess.run(
        [slipway.command, "chat", name], input="Hello\n", env=slipway.environment, capture_output=True, text=True
    )
    assert (chat.returncode, bool(chat.stdout.strip())) == (0, True), chat.stderr
    slipway.run("destroy", name)
    slipway.run("report", name, "--output", "report.html")
    assert name in (tmp_path / "report.html").read_text()
    slipway.assert_nothing_left()
