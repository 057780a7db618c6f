"""No image is built here. These hold the Dockerfile's package lists to what the code imports."""

import ast
import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions

import pytest

from tests.support.checkpoints import tiny_checkpoint

OURS = {"submission", "storage", "quantize", "serving"}
# Installed with a listed package, or imported only for type checking.
IMPLIED = {"botocore", "urllib3", "starlette", "mypy_boto3_s3"}
IN_VLLM_IMAGE = {"torch", "transformers", "tokenizers", "safetensors", "compressed_tensors", "huggingface_hub", "numpy"}
IN_VLLM_IMAGE |= {"pydantic", "requests", "yaml", "jinja2", "filelock"}
# These run only in child processes, for templates and for families that the serving image builds.
CHILDREN = {f"quantize/architectures/{name}.py" for name in ("meta", "loading", "compressed", "trial")}
CHILDREN |= {"quantize/reference/tokenizer.py", "submission/chat/worker.py"}


def imported(root, packages, skipped):
    names = set()
    for path in (path for package in packages for path in (root / package).rglob("*.py")):
        for node in () if str(path.relative_to(root)) in skipped else ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - set(packages) - IMPLIED


@pytest.mark.parametrize(
    ("argument", "packages", "present", "skipped"),
    [("BUILD_PACKAGES", OURS - {"serving"}, set(), CHILDREN), ("SERVING_PACKAGES", OURS, IN_VLLM_IMAGE, ())],
)
def test_each_image_has_what_its_code_imports(root, argument, packages, present, skipped):
    listed = re.search(rf'{argument}="(.*)"', (root / "Dockerfile").read_text())[1].replace("-", "_").split()
    providers = {name: found[0].lower().replace("-", "_") for name, found in packages_distributions().items()}
    needed = imported(root, packages, skipped) - present
    assert {name for name in needed if providers.get(name) not in listed} == set()


def test_a_family_of_the_table_builds_without_what_the_build_image_lacks(tmp_path):
    lacking = tmp_path / "lacking"
    lacking.mkdir()
    for name in ("torch", "transformers", "compressed_tensors", "jinja2"):
        (lacking / f"{name}.py").write_text("raise ModuleNotFoundError(__name__, name=__name__)")
    command = [sys.executable, "-m", "quantize", tiny_checkpoint(tmp_path / "source"), tmp_path / "artifact"]
    environment = os.environ | {"PYTHONPATH": str(lacking), "SLIPWAY_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
