"""The deploy workflow's baseline, through the commands that the workflow runs, on a real repository."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from cli.main import app
from stack_state.site import HISTORY_PREFIX
from storage.store import open_store
from tests.cli.repository import commit, git


def files(*names, **fields):
    return {f"s/{n}.yaml": yaml.dump({"model_repo": "acme/m", "submission_id": f"{n}_v1", **fields}) for n in names}


def slipway(*arguments, code=0):
    result = CliRunner().invoke(app, [*arguments, "--json"])
    assert result.exit_code == code, result.output
    return json.loads(result.stdout), result.stderr


def record(step, name="fleet"):
    return slipway("baseline", name, f"--{step}")[0]


def pending_changes(name="fleet"):
    found = slipway("changes", "s", "--baseline", name)[0]
    return found["files"], sorted(found["removed"])


@pytest.fixture
def repo(tmp_path, monkeypatch):
    commit(tmp_path / "repo", files("a", "b"))
    monkeypatch.chdir(tmp_path / "repo")
    monkeypatch.setenv("SLIPWAY_HOME", str(tmp_path / "home"))
    return tmp_path / "repo"


def test_before_any_run_has_finished_all_files_and_all_deletions_count(repo):
    commit(repo, {"s/b.yaml": None})
    commit(repo, files("c"))
    record("begin")
    assert pending_changes() == (["s/a.yaml", "s/c.yaml"], ["b_v1"])
    record("finish")
    assert pending_changes() == ([], [])
    assert pending_changes("another workflow") == (["s/a.yaml", "s/c.yaml"], ["b_v1"])


def test_a_failed_run_leaves_its_work_to_the_next(repo):
    good = record("finish")["commit"]
    commit(repo, files("c") | {"s/b.yaml": None})
    record("begin")
    head = commit(repo, files("d") | {"s/c.yaml": None})
    assert record("begin") == {"name": "fleet", "commit": good, "attempted": [head]}
    assert pending_changes() == (["s/d.yaml"], ["b_v1", "c_v1"])


@pytest.mark.parametrize("dropped_run", ["begin", "finish"])
def test_what_a_forced_push_drops_is_undone(repo, dropped_run):
    start = record("finish")["commit"]
    commit(repo, files("c") | files("a", profile="fp8"))
    record(dropped_run)
    git(repo, "reset", "--hard", start)
    commit(repo, files("d"))
    record("begin")
    assert pending_changes() == (["s/a.yaml", "s/d.yaml"], ["c_v1"])


def test_a_baseline_that_git_has_lost_is_a_warning_and_everything_counts(repo, monkeypatch):
    lost = record("finish")["commit"]
    commit(rewritten := repo.with_name("rewritten"), files("a", "c"))
    commit(rewritten, {"s/c.yaml": None})
    monkeypatch.chdir(rewritten)
    assert pending_changes() == (["s/a.yaml"], ["c_v1"])
    assert f"git does not have {lost}" in slipway("changes", "s", "--baseline", "fleet")[1]


def test_a_shallow_clone_cannot_stand_for_the_whole_history(repo, monkeypatch):
    commit(repo, {"s/b.yaml": None})
    git(repo.parent, "clone", "--depth=1", f"file://{repo}", "shallow")
    monkeypatch.chdir(repo.with_name("shallow"))
    assert "shallow clone" in slipway("prune", "s", "--baseline", "fleet", code=2)[0]["error"]


@pytest.mark.parametrize(
    "arguments", [["baseline", "fleet", "--begin", "--finish"], ["prune", "s", "--since", "HEAD", "--baseline", "x"]]
)
def test_options_that_contradict_each_other(repo, arguments):
    assert "Choose one" in slipway(*arguments, code=2)[0]["error"]


def test_a_clusters_baseline_outlives_the_runner_and_the_journal(repo, minio, bucket, monkeypatch):
    settings = {"target": "kubernetes", "namespace": "models", "image": "slipway:1", "s3": {"endpoint": minio.endpoint}}
    places = {"models_bucket": bucket, "rewards_bucket": bucket, "backend": "s3://state"}
    (platform := repo.with_name("platform.yaml")).write_text(yaml.dump(settings | places))
    for name, value in (minio.environment() | {"SLIPWAY_PLATFORM": str(platform)}).items():
        monkeypatch.setenv(name, value)
    record("finish")
    open_store(f"s3://{bucket}/{HISTORY_PREFIX}", minio).clear()
    monkeypatch.setenv("SLIPWAY_HOME", str(repo.with_name("next runner")))
    commit(repo, {"s/b.yaml": None})
    assert pending_changes() == ([], ["b_v1"])
