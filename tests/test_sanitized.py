"""Runs the kernels' tests on a copy that is compiled with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCES = ("submission", "http_support", "storage", "quantize", "serving", "tests")
TESTS = ("serving/test_kernels.py", "serving/test_embedded.py", "quantize/test_kernels.py")
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1"


def library(name):
    return subprocess.run(["cc", f"-print-file-name={name}"], capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.slow
def test_the_kernels_touch_only_their_own_memory_and_do_nothing_undefined(root, tmp_path):
    if not shutil.which("cc") or not Path(library("libasan.so")).is_absolute():
        pytest.skip("it needs GCC's sanitizers")
    for name in SOURCES:
        shutil.copytree(root / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(root / name, tmp_path)

    def run(*arguments, **variables):
        options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *arguments], **options)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    run("setup.py", "build_ext", "--inplace", CFLAGS=FLAGS, LDFLAGS=FLAGS, SLIPWAY_REQUIRE_KERNELS="1")
    # Python frees little at its exit, and hides small overruns in its own allocator.
    sanitizer_env = {"ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    sanitizer_env["LD_PRELOAD"] = f"{library('libasan.so')} {library('libstdc++.so')}"
    found = run(
        "-c", "import quantize._kernels as a, serving._kernels as b; print(a.__file__, b.__file__)", **sanitizer_env
    )
    assert all(tmp_path in Path(path).parents and b"__asan_" in Path(path).read_bytes() for path in found.split())
    run("-m", "pytest", "-q", "--capture=no", *(f"tests/{name}" for name in TESTS), **sanitizer_env)
