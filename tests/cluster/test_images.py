"""No image is built here. These hold the Dockerfile's package lists to what the code imports."""

import ast
import os
import re
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import packages_distributions, requires

import pytest
from packaging.requirements import Requirement

from tests.support.checkpoints import tiny_checkpoint

OURS = {"submission", "http_support", "storage", "quantize", "serving", "arena", "router"}
# Installed with a listed package, or imported only for type checking.
IMPLIED = {"botocore", "urllib3", "starlette", "yarl", "pydantic_core", "mypy_boto3_s3"}
IN_VLLM_IMAGE = {"torch", "transformers", "tokenizers", "safetensors", "compressed_tensors", "huggingface_hub", "numpy"}
IN_VLLM_IMAGE |= {"pydantic", "requests", "yaml", "jinja2", "filelock"}
# Only the router and the local proxy import this.
PROXY = {"http_support/reverse_proxy.py"}
# These run only in child processes, for templates and for families that the serving image builds.
CHILDREN = {
    f"quantize/architectures/{name}.py" for name in ("meta_model", "hf_config", "compressed", "dry_run", "value_checks")
}
CHILDREN |= {"quantize/introspection/tokenizer_query.py", "submission/chat/worker.py"}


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
    [
        ("BUILD_PACKAGES", OURS - {"serving", "arena", "router"}, set(), CHILDREN | PROXY),
        ("SERVING_PACKAGES", OURS, IN_VLLM_IMAGE, ()),
    ],
)
def test_each_image_has_what_its_code_imports(root, argument, packages, present, skipped):
    listed = re.search(rf'{argument}="(.*)"', (root / "Dockerfile").read_text())[1].replace("-", "_").split()
    providers = {name: found[0].lower().replace("-", "_") for name, found in packages_distributions().items()}
    needed = imported(root, packages, skipped) - present
    assert {name for name in needed if providers.get(name) not in listed} == set()


def test_the_router_runs_without_numpy_which_its_image_lacks(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError(__name__, name=__name__)")
    (tmp_path / "votes.jsonl").write_text('{"format": 1, "id": 1}\n')
    for arguments in (["router", "--help"], ["arena.compaction", "votes", "votes.jsonl", "votes.parquet"]):
        done = subprocess.run([sys.executable, "-m", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "votes.parquet").exists()


def test_a_family_of_the_table_builds_without_what_the_build_image_lacks(tmp_path):
    lacking = tmp_path / "lacking"
    lacking.mkdir()
    for name in ("torch", "transformers", "compressed_tensors", "jinja2"):
        (lacking / f"{name}.py").write_text("raise ModuleNotFoundError(__name__, name=__name__)")
    command = [sys.executable, "-m", "quantize", tiny_checkpoint(tmp_path / "source"), tmp_path / "artifact"]
    environment = os.environ | {"PYTHONPATH": str(lacking), "SLIPWAY_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def listed_in(root, argument):
    return re.search(rf'{argument}="(.*)"', (root / "Dockerfile").read_text())[1].split()


def required_by(package):
    found = map(Requirement, requires(package) or [])
    return {each.name.lower().replace("-", "_") for each in found if not each.marker or each.marker.evaluate()}


def test_only_packages_whose_requirements_the_image_has_are_installed_without_them(root):
    resolved = listed_in(root, "SERVING_PACKAGES")
    assert [package for package in resolved if "torch" in required_by(package)] == []
    for package in listed_in(root, "TORCH_PACKAGES"):
        assert required_by(package) <= {*IN_VLLM_IMAGE, *resolved, "pyyaml", "packaging"}


def wheel(folder, name, version="1", requirement=None):
    """An empty stand-in for a package."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", metadata + f"Requires-Dist: {requirement}\n" * bool(requirement))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return path


@pytest.mark.slow
def test_the_serving_stage_keeps_an_nccl_that_is_later_than_torch_pins(root, tmp_path):
    """The real pip runs the Dockerfile's own commands, on stand-ins with the versions of vLLM's image."""
    venv.create(tmp_path / "image", with_pip=True)
    lists = {name: listed_in(root, name) for name in ("SERVING_PACKAGES", "TORCH_PACKAGES")}
    environment = {name: " ".join(packages) for name, packages in lists.items()}
    environment |= {"PATH": f"{tmp_path}/image/bin:{os.defpath}", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def run(script):
        subprocess.run(["sh", "-ec", script], env=environment | {"PIP_CONFIG_FILE": os.devnull}, check=True)
        return {path.name.removesuffix(".dist-info") for path in tmp_path.glob("image/lib/*/site-packages/*.dist-info")}

    for name, packages in lists.items():
        for package in packages:
            wheel(tmp_path, package, requirement="torch" if name == "TORCH_PACKAGES" else None)
    _, later = (wheel(tmp_path, "nvidia-nccl-cu13", version) for version in ("2.29.7", "2.30.7"))
    torch = wheel(tmp_path, "torch", "2.13.0+cu130", "nvidia-nccl-cu13==2.29.7")
    before = run(f"python3 -m pip install --no-deps {torch} {later}")

    commands = "\n".join(re.findall(r"python3 -m pip .*(?= \\)", (root / "Dockerfile").read_text()))
    after = run(commands.replace("/source/", f"{tmp_path}/").replace("/source", str(wheel(tmp_path, "slipway"))))
    assert before | {"accelerate-1", "boto3-1", "slipway-1"} <= after
    assert "nvidia_nccl_cu13-2.29.7" in run("python3 -m pip install accelerate"), "a plain install downgrades it"
