"""An earlier release, taken from git's history and made runnable beside this checkout."""

import compileall
import io
import subprocess
import sys
import sysconfig
import tarfile
import venv
from dataclasses import dataclass
from pathlib import Path

# The first release wrote plans of format 1, and the second those of formats 2 and 3.
COMMIT = "512e3f201215aef5c484057cab1313ba69d1f659"
SECOND_COMMIT = "ed58b89e6dc3fd0c340ad87199a59b0c90d711b1"
ROOT = Path(__file__).parents[2]


class NotInHistoryError(Exception):
    pass


@dataclass(frozen=True)
class Release:
    tree: Path
    python: Path
    command: Path


def install_release(folder, commit=COMMIT):
    """Without its native kernels, which are optional."""
    tree, environment = Path(folder).resolve() / "tree", Path(folder).resolve() / "environment"
    with tarfile.open(fileobj=io.BytesIO(_archive(commit))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tree, [member for member in archive if not member.name.startswith("tests")])
    compileall.compile_dir(tree, quiet=1)

    venv.create(environment, symlinks=True)
    # It borrows the dependencies. Their folders' own .pth files are not read, so the checkout is out of reach.
    borrowed = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (packages / "release.pth").write_text("\n".join([str(tree), *borrowed]))
    release = Release(tree, environment / "bin" / "python", environment / "bin" / "slipway")
    release.command.write_text(f"#!/bin/sh\nexec '{release.python}' -P -m cli \"$@\"\n")
    release.command.chmod(0o755)

    script = "import cli, components, serving; print(cli.__file__, components.__file__, serving.__file__, sep='\\n')"
    files = subprocess.check_output([release.python, "-P", "-c", script], text=True).splitlines()
    assert {Path(file).parents[1] for file in files} == {tree}, f"the release's Python imports {files}"
    return release


def _archive(commit):
    try:
        return subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise NotInHistoryError(
            f"git cannot read the released commit {commit[:7]} here. "
            "It needs a clone with the whole history (`git fetch --unshallow`)."
        ) from error
