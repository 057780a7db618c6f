"""No image is built here. These hold the Dockerfile's package lists to what the code imports."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

import pytest

OURS = {"submission", "storage", "quantize", "serving"}
# Installed with a listed package, or imported only for type checking.
IMPLIED = {"botocore", "urllib3", "starlette", "mypy_boto3_s3"}
IN_VLLM_IMAGE = {"torch", "transformers", "tokenizers", "safetensors", "compressed_tensors", "huggingface_hub", "numpy"}
IN_VLLM_IMAGE |= {"pydantic", "requests", "yaml"}


def imported(root, packages):
    names = set()
    for path in (path for package in packages for path in (root / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - set(packages) - IMPLIED


@pytest.mark.parametrize(
    ("argument", "packages", "present"),
    [("BUILD_PACKAGES", OURS - {"serving"}, set()), ("SERVING_PACKAGES", OURS, IN_VLLM_IMAGE)],
)
def test_each_image_has_what_its_code_imports(root, argument, packages, present):
    listed = re.search(rf'{argument}="(.*)"', (root / "Dockerfile").read_text())[1].replace("-", "_").split()
    providers = {name: found[0].lower().replace("-", "_") for name, found in packages_distributions().items()}
    assert {name for name in imported(root, packages) - present if providers.get(name) not in listed} == set()
