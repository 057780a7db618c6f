"""A fleet in git, run by the example workflows: the real engine, state and artifacts in MinIO, and the local target.

The Hub, the predictor and GitHub's runner are stand-ins. The tests share one deployed stack, which the last removes.
"""

import itertools
import json
import os
import shutil
import subprocess
import uuid

import boto3
import pytest
import yaml
from typer.testing import CliRunner

from cli.main import app
from storage.store import S3Access, open_store
from targets.tools import find_tool
from tests.cli.repository import commit, git
from tests.cli.runner import WORKFLOWS, Run
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gates import TINY_GATE
from tests.support.hub import running_hub
from tests.support.slipway import QUICK, Slipway

# A name that a shell, xargs, an option parser or Markdown would each like to interpret.
FILE = "submissions/-it's `$(echo a)` @b.yaml"
PASSPHRASE = {"PULUMI_CONFIG_PASSPHRASE": "for tests"}


def submission(repo="acme/tiny", name="tiny_v1", params=None, **fields):
    spec = {"model_repo": repo, "submission_id": name, "generation_params": QUICK | (params or {}), **fields}
    return yaml.safe_dump(spec)


def keys_of(access):
    return {"AWS_ACCESS_KEY_ID": access.access_key, "AWS_SECRET_ACCESS_KEY": access.secret_key}


def read_only_keys(minio):
    """Temporary keys under a policy, as a role gives them."""
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
    session = boto3.Session(minio.access_key, minio.secret_key, region_name=minio.region)
    keys = session.client("sts", endpoint_url=minio.endpoint).assume_role(
        RoleArn="arn:aws:iam::111122223333:role/slipway-preview",
        RoleSessionName="preview",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}),
        DurationSeconds=7200,
    )["Credentials"]
    access = S3Access(access_key=keys["AccessKeyId"], secret_key=keys["SecretAccessKey"])
    return keys_of(access) | {"AWS_SESSION_TOKEN": keys["SessionToken"]}


class Team:
    def __init__(self, folder, minio, hub, operator):
        self.folder, self.hub, self.operator, self.repository = folder, hub, operator, folder / "repository"
        self.checkpoint = tiny_checkpoint(folder / "tiny")
        self.pinned = hub.publish("acme/tiny", self.checkpoint)
        self.bucket = f"fleet-{uuid.uuid4().hex[:12]}"
        self.store = open_store(f"s3://{self.bucket}", minio)
        self.store.ensure_bucket()
        self.options = f"endpoint={minio.endpoint[7:]}&disableSSL=true&s3ForcePathStyle=true&region=us-east-1"
        self.endpoint, self.reader, self._runs = minio.endpoint, read_only_keys(minio) | PASSPHRASE, itertools.count()

    def platform(self, **settings):
        usual = {"backend": f"s3://{self.bucket}/state?{self.options}", "s3": {"endpoint": self.endpoint}}
        buckets = {"models_bucket": self.bucket, "rewards_bucket": self.bucket}
        return yaml.safe_dump({**usual, **buckets, "gate": TINY_GATE, **settings})

    def pull_request(self, files):
        """A clone whose HEAD is the trial merge."""
        clone = self.folder / f"request-{next(self._runs)}"
        git(self.folder, "clone", self.repository, clone)
        git(clone, "switch", "--create", "change")
        commit(clone, files)
        git(clone, "switch", "main")
        git(clone, "merge", "--no-ff", "--no-edit", "change")
        return clone

    def runner(self, credentials):
        folder = self.folder / f"runner-{next(self._runs)}"
        fresh = {"SLIPWAY_HOME": str(folder / "home"), "PULUMI_HOME": str(folder / "pulumi")}
        return folder, {"HF_ENDPOINT": self.hub.url, **fresh, **credentials}

    def preview_workflow(self, files, trusted=True):
        folder, variables = self.runner(self.reader if trusted else {})
        return Run("slipway-preview.yml", self.pull_request(files), folder, os.environ | variables, trusted)

    def deploy_workflow(self, last_good_run=""):
        variables = self.operator.environment | {"LAST_GOOD_RUN": last_good_run}
        return Run("slipway-deploy.yml", self.repository, self.runner({})[0], variables)

    def preview(self, files, *options, code=0, variables=None):
        """The command alone, in this process. Gives its JSON, by id."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.pull_request(files))
            arguments = ["preview", "submissions", "--platform", "platform.yaml", "--json", *options]
            environment = self.runner(self.reader if variables is None else variables)[1]
            result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return {preview["submission_id"]: preview for preview in json.loads(result.stdout)}


@pytest.fixture(scope="module")
def team(tmp_path_factory, minio):
    folder = tmp_path_factory.mktemp("team")
    with running_hub() as hub, Slipway(folder, HF_ENDPOINT=hub.url, **keys_of(minio), **PASSPHRASE) as operator:
        team = Team(folder, minio, hub, operator)
        operator.stand_in_predictor()
        operator.platform_file.write_text(team.platform())
        team.first_commit = commit(team.repository, {"platform.yaml": team.platform(), FILE: submission()})
        team.first_run = run = team.deploy_workflow()
        assert run.passed, run.log
        yield team


def kinds(preview):
    return [effect["kind"] for effect in preview["effects"]]


def test_actionlint_accepts_every_workflow(root):
    files = [*WORKFLOWS.glob("*.yml"), *root.glob(".github/workflows/*.yml")]
    done = subprocess.run([find_tool("actionlint", "actionlint"), *files], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(files)) == (0, "", 5)


@pytest.mark.parametrize("path", sorted(WORKFLOWS.glob("*.yml")), ids=lambda path: path.name)
def test_nothing_is_interpolated_into_a_shell_and_forks_get_no_secrets(path):
    workflow = yaml.safe_load(path.read_text())
    assert [step for job in workflow["jobs"].values() for step in job["steps"] if "${{" in step.get("run", "")] == []
    assert set(workflow[True]) <= {"pull_request", "push", "schedule", "workflow_dispatch"}  # YAML reads `on` as true
    assert workflow["permissions"] == {}


def test_a_pull_request_gets_its_comment_from_a_fresh_read_only_runner(team):
    latest = team.hub.publish("acme/tiny", team.checkpoint)
    before, sent = list(team.store.entries()), len(team.hub.requests)
    changed = submission(params={"temperature": 0.7})
    run = team.preview_workflow({FILE: changed, "submissions/new.yaml": submission(name="new_v1", profile="fp8")})
    assert run.passed, run.log
    for words in (
        "**1 new, 1 to update**",
        f"``{FILE}``",
        "- generation_params.temperature: 1.0\n+ generation_params.temperature: 0.7\n```",
        "**What follows:** A new endpoint beside the old; a new stress check.",
        f"is now {latest[:7]}; the stack stays on {team.pinned[:7]}.",
        '+ profile: "fp8"',
        "**What follows:** A build of the model (under 0.01 GB",
        "LlamaForCausalLM",
    ):
        assert words in run.summary
    assert run.gh_calls == [f"pr comment 7 --body-file {run.temp}/comment.md --edit-last --create-if-none"]
    assert (run.temp / "comment.md").read_text() == run.summary
    assert list(team.store.entries()) == before
    assert all(request.range for request in team.hub.requests[sent:] if request.host == "cdn")


def test_a_fork_is_checked_as_far_as_it_can_be(team):
    team.hub.publish("acme/gated", team.checkpoint, gated=True)
    gated = submission("acme/gated", "gated_v1")
    run = team.preview_workflow({FILE: submission(profile="w8a8"), "submissions/gated.yaml": gated}, trusted=False)
    assert run.passed, run.log
    assert run.summary.count("could not be read without credentials") == 1
    for words in (
        "**2 not compared**",
        '- profile: "w8a16"\n+ profile: "w8a8"',
        "LlamaForCausalLM",
        "without a Hub token",
    ):
        assert words in run.summary
    assert ("What follows" in run.summary, run.gh_calls) == (False, [])


def test_the_merged_pull_request_gets_the_gates_verdict(team):
    run = team.first_run
    assert "**1 deployed, 0 failed**" in run.summary and "The stress check passed: 2 requests" in run.summary
    assert "127.0.0.1" not in run.summary and (run.temp / "comment.md").read_text() == run.summary
    assert f"commits/{team.first_commit}/pulls" in run.gh_calls[-2]
    assert run.gh_calls[-1] == f"pr comment 7 --body-file {run.temp}/comment.md"


def test_a_forks_bad_submission_is_still_refused(team):
    broken = shutil.copytree(team.checkpoint, team.folder / "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    team.hub.publish("acme/broken", broken)
    files = {
        f"submissions/{name}.yaml": submission(f"acme/{name}", f"{name}_v1") for name in ("broken", "ours", "typo")
    }
    files |= {"platform.yaml": team.platform(limits={"private_repos": ["acme/ours"]}), FILE: None}
    found = team.preview(files, "--since", "HEAD^1", code=2, variables={})
    assert {name: preview["outcome"] for name, preview in found.items()} == {
        "broken_v1": "refused",
        "ours_v1": "not compared",
        "typo_v1": "refused",
        "tiny_v1": "teardown",
    }


def test_a_clusters_fork_needs_no_cluster_and_no_passphrase(team):
    cluster = {"target": "kubernetes", "namespace": "models", "image": "slipway:1"}
    newer_sdk = f"s3://{team.bucket}/state?awssdk=v2&region=us-east-1&endpoint={team.endpoint}"
    for settings, variables in ((cluster, {}), (cluster | {"backend": newer_sdk}, PASSPHRASE)):
        preview = team.preview({"platform.yaml": team.platform(**settings)}, "--exit-code", code=3, variables=variables)
        assert preview["tiny_v1"]["outcome"] == "not compared"
        assert "small" in "".join(preview["tiny_v1"]["findings"])


def test_two_files_with_one_id_fail_the_run_and_still_get_a_comment(team):
    run = team.preview_workflow({"submissions/twin.yaml": submission()})
    assert run.codes == {"Preview": 2, "Comment": 0}
    assert "have the same id, tiny_v1" in run.summary


def test_credentials_that_are_turned_down_are_a_failure_and_no_fork(team):
    wrong = {"AWS_ACCESS_KEY_ID": "unknown-key", "AWS_SECRET_ACCESS_KEY": "unknown-secret", **PASSPHRASE}
    preview = team.preview({}, code=1, variables=wrong)["tiny_v1"]
    assert (preview["outcome"], bool(preview["findings"])) == ("failed", True)
    assert "InvalidAccessKeyId" in preview["error"]


def test_read_access_is_enough_for_a_backend_that_is_still_empty(team):
    empty = team.platform(backend=f"s3://{team.bucket}/empty?{team.options}")
    assert team.preview({"platform.yaml": empty})["tiny_v1"]["outcome"] == "new"


def test_the_exit_code_for_changes_is_on_request(team):
    team.hub.publish("acme/tiny", team.checkpoint)
    assert team.preview({FILE: f"# A comment.\n{submission()}"}, "--exit-code")["tiny_v1"]["outcome"] == "no changes"
    assert kinds(team.preview({}, "--exit-code", "--update-source", code=3)["tiny_v1"]) == [
        "build",
        "endpoint",
        "check",
    ]


def test_a_deployed_stack_is_previewed_without_the_hub(team):
    team.hub.fail(404, times=99)
    try:
        preview = team.preview({})["tiny_v1"]
    finally:
        team.hub.heal()
    assert preview["outcome"] == "no changes"
    assert "Whether acme/tiny has moved" in preview["unchecked"][0]


@pytest.mark.parametrize(
    ("spec", "settings", "words"),
    [
        ({"developer_uid": "another"}, {}, "belongs to the developer acme"),
        ({}, {"models_bucket": "elsewhere"}, "cannot move"),
        ({}, {"limits": {"best_of": 1}}, "allows at most 1"),
    ],
)
def test_what_up_would_refuse(team, spec, settings, words):
    files = {FILE: submission(**spec), "platform.yaml": team.platform(**settings)}
    assert words in team.preview(files, code=2)["tiny_v1"]["error"]


def test_a_new_key_restarts_the_endpoint_and_is_not_shown(team):
    preview = team.preview({}, variables=team.reader | {"SLIPWAY_API_KEY": "key-93ac71"})["tiny_v1"]
    assert (kinds(preview), preview["changes"][0]["field"]) == (["endpoint", "check"], "api_key")
    assert "key-93ac71" not in json.dumps(preview)


@pytest.mark.parametrize(
    ("spec", "settings", "expected"),
    [
        ({}, {}, []),
        ({}, {"gate": TINY_GATE | {"requests": 3}}, ["check"]),
        ({}, {"limits": {"best_of": 9}}, ["settings"]),
        ({"params": {"top_k": 5}}, {}, ["endpoint", "check"]),
        ({"profile": "w8a8"}, {}, ["build", "endpoint", "check"]),
    ],
)
@pytest.mark.slow
def test_what_follows_is_what_the_engine_would_do(team, spec, settings, expected):
    files = {FILE: submission(**spec), "platform.yaml": team.platform(**settings)}
    at_home = team.reader | {"SLIPWAY_HOME": str(team.operator.home.root)}
    preview = team.preview(files, "--engine", variables=at_home)["tiny_v1"]
    touched = {kind for operation, kind, _ in preview["steps"] if operation != "delete"}
    by_engine = [
        k
        for k, name in (("build", "SharedBuild"), ("endpoint", "Predictor"), ("check", "StressCheck"))
        if name in touched
    ]
    assert kinds(preview) == expected == (by_engine or ["settings"] * ("Record" in touched))


def test_chat_and_stress_find_the_stack(team):
    operator = team.operator
    assert operator.json("chat", "tiny_v1", "-m", "Hello")[0]["model_name"] == "tiny-v1"
    assert operator.json("stress", "tiny_v1")["count"] == 2


@pytest.mark.slow
def test_a_replaced_version_goes_only_after_its_successor_has_passed(team):
    def serving():
        return {row["submission_id"] for row in team.operator.json("ls", "--check") if row["answers"]}

    start = git(team.repository, "rev-parse", "HEAD")
    good = commit(team.repository, {"submissions/m.yaml": submission(name="m_v1")})
    assert team.deploy_workflow(start).passed
    summary = team.preview_workflow({"submissions/m.yaml": submission(name="m_v2")}).summary
    assert "only after its successor has passed the check.\n\nIts successor is `m_v2`." in summary

    team.operator.stand_in_predictor("status:500")
    commit(team.repository, {"submissions/m.yaml": submission(name="m_v2")})
    run = team.deploy_workflow(good)
    assert not run.passed and "m_v1 is kept, since m_v2, which replaces it, is not serving" in run.log
    assert serving() == {"tiny_v1", "m_v1"}
    assert "HTTP 500" in run.summary and run.gh_calls.count(f"pr comment 7 --body-file {run.temp}/comment.md") == 1

    # A file that cannot be read fails the run, and holds nothing else up.
    team.operator.stand_in_predictor()
    commit(team.repository, {"submissions/bad.yaml": "model_repo: acme/bad\nx: !!bool maybe\n"})
    run = team.deploy_workflow(good)
    assert (bool(run.codes["Deploy"]), run.codes["Destroy"]) == (True, 0), run.log
    assert serving() == {"tiny_v1", "m_v2"}

    commit(team.repository, {"submissions/bad.yaml": None, "submissions/m.yaml": None})
    assert team.deploy_workflow(good).passed
    assert serving() == {"tiny_v1"}


@pytest.mark.slow
def test_a_stack_goes_when_a_forced_push_drops_the_failed_run_that_made_it(team):
    def baseline():
        return team.operator.json("baseline", "${{ github.repository }}/slipway-deploy")["commit"]

    start, good = git(team.repository, "rev-parse", "HEAD"), baseline()
    commit(team.repository, {"submissions/d.yaml": submission(name="d_v1"), "submissions/bad.yaml": "model_repo: []"})
    assert not team.deploy_workflow().passed
    assert team.operator.json("status", "d_v1")["answers"] and baseline() == good

    git(team.repository, "reset", "--hard", start)
    run = team.deploy_workflow()
    assert run.passed and "warning" not in run.log, run.log
    assert team.operator.json("status", "d_v1")["status"] == "torndown" and baseline() == start


@pytest.mark.slow
def test_a_channel_goes_through_pull_requests_and_merges(team):
    def channel(**traffic):
        return {"submissions/a.yaml": yaml.safe_dump({"channel": "prod", "traffic": traffic})}

    def merge(files):
        last = git(team.repository, "rev-parse", "HEAD")
        commit(team.repository, files)
        run = team.deploy_workflow(last)
        assert run.passed, run.log
        return {row["submission_id"] for row in team.operator.json("ls", "--check") if row["answers"]}

    # The channel's file sorts before its member's.
    assert merge(channel(c_v1=100) | {"submissions/c1.yaml": submission(name="c_v1")}) == {"tiny_v1", "c_v1", "prod"}
    canary = {"submissions/c2.yaml": submission(name="c_v2")}
    run = team.preview_workflow(canary | channel(c_v1=90, c_v2=10))
    assert run.passed and "| `c_v1` | 100% | 90% |" in run.summary and "| 10% |" in run.summary, run.summary
    assert "c_v3" in team.preview(channel(c_v3=100), "--since", "HEAD^1", code=2)["prod"]["error"]
    gone = {"submissions/c1.yaml": None}
    assert "the channel prod" in team.preview(gone, "--since", "HEAD^1", code=2)["c_v1"]["error"]

    leaving = team.preview(canary | gone | channel(c_v2=100), "--since", "HEAD^1")["c_v1"]
    assert leaving["outcome"] == "teardown" and "kept until 24h after it leaves" in leaving["warnings"][0]
    # c_v1 is spared for a rollback, and goes with the channel below.
    assert merge(canary | gone | channel(c_v2=100)) == {"tiny_v1", "c_v1", "c_v2", "prod"}

    lifetimes = {"deactivate_idle": "1s", "protected": ["tiny_*"]}
    commit(team.repository, {"platform.yaml": team.platform(lifetimes=lifetimes)})
    run = Run("slipway-expire.yml", team.repository, team.runner({})[0], team.operator.environment)
    assert run.passed and "a member of the channel prod" in run.summary, run.log
    commit(team.repository, {"platform.yaml": team.platform()})
    assert merge({"submissions/a.yaml": None, "submissions/c2.yaml": None}) == {"tiny_v1"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"developer_uid": "another"}, "it belongs to the developer acme"), ({}, "not from other/thief.yaml")],
    ids=["another developer", "another file"],
)
def test_deleting_a_file_that_only_named_a_stack_leaves_it(team, monkeypatch, fields, words):
    clone = team.pull_request({"other/thief.yaml": submission(**fields)})
    commit(clone, {"other/thief.yaml": None})
    arguments = (clone / "other", "--since", "HEAD^1")
    monkeypatch.setattr(team.operator, "folder", clone)
    (preview,) = team.operator.json("preview", *arguments)
    assert (preview["outcome"], preview["effects"]) == ("no changes", []) and words in preview["warnings"][0]
    (outcome,) = team.operator.json("prune", *arguments)
    assert outcome["status"] == "kept" and words in outcome["reason"]
    assert team.operator.json("status", "tiny_v1")["answers"]


def test_a_deleted_file_shows_as_a_teardown_and_the_merge_leaves_nothing(team):
    preview = team.preview({FILE: None}, "--since", "HEAD^1")["tiny_v1"]
    assert (preview["outcome"], preview["file"]) == ("teardown", FILE)
    assert preview["effects"][0]["text"].startswith("a teardown of its endpoint and")
    # Its own run was dropped from the queue, so this one never had a stack.
    commit(team.repository, {"submissions/brief.yaml": submission(name="brief_v1")})
    commit(team.repository, {FILE: None, "submissions/brief.yaml": None})
    # GitHub has deleted every earlier run by now.
    run = team.deploy_workflow()
    assert run.passed, run.log
    assert team.operator.processes() == []
    assert team.store.folders() == ["state"]
    page = (team.folder / team.operator.json("report", "tiny_v1")["file"]).read_text()
    for words in ("tiny_v1: torndown", "build model", "The stress check passed", "acme/tiny"):
        assert words in page
