"""Ways in which an operator could lose a version that serves, without having named it."""

import json
import shutil
import time

import pytest

from fleet.core import Fleet
from fleet.teardown import Selector, destroy
from submission.plan import PLAN_FORMAT
from targets.s3_prefixes import MARKER
from tests.support.kms import running_kms
from tests.support.slipway import PREDICTOR, PULUMI_FAILED, ask

UP = ("up", "--yes", "--skip-preview")


@pytest.fixture
def file(slipway):
    slipway.stand_in_predictor()
    return slipway.submission("acme/tiny")


def exported(slipway, name="m_v1"):
    return slipway.pulumi("stack", "export", "--show-secrets", "--stack", name).stdout


def predictors(slipway):
    return [process.pid for process in slipway.processes(PREDICTOR)]


def files_in(folder):
    kept = (path for path in folder.rglob("*") if "s3" not in path.relative_to(folder).parts)
    return {path: path.stat().st_mtime_ns for path in kept}


@pytest.mark.slow
def test_the_backend_says_what_serves_and_how_old_it_is(slipway, file, monkeypatch):
    assert slipway.json("ls") == [] and not slipway.home.root.exists()
    url, deployed = slipway.json("up", file)["url"], time.time()
    listed = slipway.json("ls")
    shutil.rmtree(slipway.home.journal / "m_v1")
    before = files_in(slipway.home.root)
    assert slipway.json("ls") == listed
    assert slipway.json("status", "m_v1")["answers"] is True
    assert files_in(slipway.home.root) == before, "a listing writes nothing"

    slipway.run("up", slipway.submission("acme/tiny", generation_params={"max_input_tokens": 4096}), code=2)
    (row,) = slipway.json("ls")
    assert (row["status"], row["updated"]) == ("deployed", listed[0]["updated"]) and "context" in row["reason"]
    assert slipway.json("destroy", "--failed", "--yes") == []
    # As when it was failed at the moment of the selection, and has been deployed since.
    monkeypatch.setenv("SLIPWAY_HOME", str(slipway.home.root))
    assert destroy(Fleet(None), "m_v1", objection=Selector(failed=True).objection).reason == "it is deployed now"
    slipway.environment["PULUMI_CONFIG_PASSPHRASE"] = "another"
    for command in (("up", file), ("destroy", "m_v1")):
        error = slipway.json(*command, code=1)["error"]
        assert "made with another passphrase" in error and "Cleaning up" not in error
    del slipway.environment["PULUMI_CONFIG_PASSPHRASE"]
    assert ask(url).ok
    assert len(slipway.json("destroy", "--older-than", f"{time.time() - deployed:.3f}s", "--yes")) == 1
    slipway.assert_nothing_left()


@pytest.mark.slow
def test_a_stack_that_was_exported_is_nobodys_leftover(slipway, file, tmp_path):
    url = slipway.json("up", file)["url"]
    (tmp_path / "state.json").write_text(exported(slipway))
    slipway.pulumi("stack", "rm", "m_v1", "--force", "--yes")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    slipway._exports += f"\nexport PULUMI_BACKEND_URL=file://{elsewhere}"
    slipway.pulumi("stack", "init", "m_v1")
    slipway.pulumi("stack", "import", "--file", tmp_path / "state.json")

    for _ in ("with its journal", "without"):
        assert [(each["removed"], bool(each["doubt"])) for each in slipway.json("gc", "--remove")] == [(False, True)]
        assert "may still be serving" in slipway.run("destroy", "--if-exists", "m_v1", code=1).text
        shutil.rmtree(slipway.home.journal / "m_v1", ignore_errors=True)
    assert "is already here" in slipway.run("up", file, code=2).text
    slipway.run("destroy", "--failed", "--yes", code=None)
    assert [each["removed"] for each in slipway.json("gc", "--remove")] == [False]
    assert ask(url).ok

    slipway.environment["PULUMI_BACKEND_URL"] = f"file://{elsewhere}"
    assert slipway.json("status", "m_v1")["status"] == "deployed"
    for _ in range(2):
        slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left()


@pytest.mark.slow
def test_a_failed_up_removes_only_what_it_began_and_gc_what_never_served(slipway, file):
    slipway.stand_in_predictor("status:500")
    slipway.run("up", file, "--keep-failed", code=1)
    kept, objects = predictors(slipway), list(slipway.bucket().entries())
    failed = slipway.run("up", slipway.submission("acme/tiny", profile="none"), code=1)
    assert "Everything that it made was removed" in failed.text
    assert (predictors(slipway), list(slipway.bucket().entries())) == (kept, objects)

    slipway.pulumi("stack", "rm", "m_v1", "--force", "--yes")
    assert [each["removed"] for each in slipway.json("gc", "--remove")] == [True]
    slipway.assert_nothing_left()


def test_a_stack_of_another_kind_is_neither_replaced_nor_destroyed(slipway, tmp_path):
    slipway.pulumi("stack", "init", "prod")
    (tmp_path / "project" / "__main__.py").write_text(
        "from pulumi.dynamic import *\n"
        "class Thing(ResourceProvider):\n"
        "    def create(self, props): return CreateResult('id', {})\n"
        "class Made(Resource): pass\n"
        "Made(Thing(), 'thing', {})\n"
    )
    slipway.pulumi(*UP)
    before, file = exported(slipway, "prod"), slipway.submission("acme/absent", "prod")
    for command in (("up", file), ("preview", file), ("destroy", "prod"), ("deactivate", "prod")):
        assert "holds more than a submission" in slipway.run(*command, code=2).text
    assert exported(slipway, "prod") == before and slipway.json("ls") == []


@pytest.mark.slow
def test_the_way_to_a_place_may_change_and_what_is_anothers_there_stays(slipway, file, minio, bucket):
    buckets = {"models_bucket": bucket, "rewards_bucket": bucket}
    slipway.environment.update(AWS_ACCESS_KEY_ID=minio.access_key, AWS_SECRET_ACCESS_KEY=minio.secret_key)
    slipway.platform(s3={"endpoint": minio.endpoint}, **buckets)
    first, running = slipway.json("up", file), predictors(slipway)

    slipway.platform(s3={"endpoint": f"{minio.endpoint}/", "region": "eu-west-1"}, **buckets)
    assert [effect["kind"] for effect in slipway.json("preview", file)[0]["effects"]] == ["settings"]
    assert (slipway.json("up", file), predictors(slipway)) == (first, running)
    resources = json.loads(exported(slipway))["deployment"]["resources"]
    sites = [json.loads(each["outputs"]["site"]) for each in resources if "site" in each.get("outputs", {})]
    assert {site["s3"]["region"] for site in sites} == {"eu-west-1"}

    store = slipway.bucket(bucket, minio)
    store.put(f"m-v1/{MARKER}", b'{"submission_id": "m-v1", "backend": "theirs"}')
    store.put("m-v1/0123456789abcdef01234567/config.json", b"theirs")
    theirs = list(store.entries("m-v1/"))
    slipway.run("up", file)
    slipway.run("destroy", "m_v1")
    assert list(store.entries()) == theirs


@pytest.mark.parametrize("later", [False, True], ids=["a tightened rule", "a later format"])
@pytest.mark.slow
def test_what_is_stored_is_not_held_to_todays_rules(slipway, file, tmp_path, later):
    slipway.run("up", file)
    state = exported(slipway)
    for quote in ('"', r"\"", r"\\\""):
        state = state.replace(f"{quote}top_p{quote}:", f"{quote}retired{quote}:1,{quote}top_p{quote}:-")
        state = state.replace(f"{quote}target{quote}:", f"{quote}added{quote}:1,{quote}target{quote}:")
    state = state.replace('"top_p":- ', '"top_p":-').replace(
        rf"\\\"format\\\":{PLAN_FORMAT}", rf"\\\"format\\\":{99 if later else PLAN_FORMAT}"
    )
    assert state.count("retired") > 5 and state.count("added") > 15
    (tmp_path / "state.json").write_text(state)
    slipway.pulumi("stack", "import", "--stack", "m_v1", "--file", tmp_path / "state.json")
    running = predictors(slipway)
    assert slipway.json("status", "m_v1")["status"] == "deployed"
    if later:
        assert "a later Slipway" in slipway.run("up", file, code=2).text
    else:
        slipway.run("up", file)
    assert predictors(slipway) == running
    slipway.run("destroy", "m_v1")
    slipway.assert_nothing_left()


def test_plain_pulumi_obeys_the_platform_variable(slipway, file):
    slipway.platform(limits={"best_of": 1})
    slipway.pulumi("stack", "init", "m_v1")
    assert "no submission in its config" in slipway.pulumi("preview", code=PULUMI_FAILED).text
    slipway.pulumi("config", "set", "submission", file)
    assert "allows at most 1" in slipway.pulumi("preview", code=PULUMI_FAILED).text
    assert slipway.json("env", "--platform", "platform.yaml")["SLIPWAY_PLATFORM"] == str(slipway.platform_file)


@pytest.mark.slow
def test_the_chosen_secrets_provider_holds_after_a_run_that_only_made_the_stack(slipway, file, tmp_path):
    with running_kms() as provider:
        slipway.environment.update(AWS_ACCESS_KEY_ID="any", AWS_SECRET_ACCESS_KEY="any")
        slipway.platform(secrets_provider=provider)
        slipway.pulumi("stack", "init", "m_v1", "--secrets-provider", provider)
        (tmp_path / "project" / "Pulumi.m_v1.yaml").unlink()
        slipway.run("up", slipway.submission("acme/absent"), code=2)
        slipway.run("up", slipway.submission("acme/tiny"))
        assert json.loads(exported(slipway))["deployment"]["secrets_providers"]["state"]["url"] == provider
        slipway.run("destroy", "m_v1")
