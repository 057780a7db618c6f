"""Stacks and artifacts that the second release made, under today's code. The predictor is the stand-in.

The tests run in order. That release merged a LoRA on a tied head into the embeddings too, ignored an adapter beside
whole weights, and gave a file without a formatter the five templates.
"""

import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from peft import LoraConfig, PeftModel, get_peft_model

from quantize.build import build
from storage.manifest import read_manifest
from storage.store import open_store
from tests.cli.chat_templates import CHATML
from tests.released import upgrade
from tests.support.checkpoints import edited_json, tiny_checkpoint
from tests.support.hub import running_hub
from tests.support.slipway import PREDICTOR, Slipway, ask
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow

CAUSAL = transformers.AutoModelForCausalLM
IDS = torch.tensor([[5, 9, 200, 31, 7]])
SAYS_SO = "An earlier release of Slipway built the model wrongly"


def lora(folder, base, targets, seed=1):
    torch.manual_seed(seed)
    model = get_peft_model(CAUSAL.from_pretrained(base), LoraConfig(r=2, target_modules=targets))
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    with edited_json(folder / "adapter_config.json") as settings:
        settings["base_model_name_or_path"] = "acme/base"
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base = tiny_checkpoint(folder / "base", dtype="float32", tie_word_embeddings=True)
    (base / "chat_template.jinja").write_text(CHATML)
    with running_hub() as hub:
        hub.publish("acme/base", base)
        hub.publish("acme/right", lora(folder / "right", base, ["q_proj"]))
        head = lora(folder / "head", base, ["q_proj", "lm_head"])
        yield SimpleNamespace(
            hub=hub,
            base=base,
            head=head,
            commit=hub.publish("acme/head", head),
            mixed=lora(shutil.copytree(base, folder / "mixed"), base, ["v_proj"]),
            trained=PeftModel.from_pretrained(CAUSAL.from_pretrained(base), head),
        )


@pytest.fixture(scope="module")
def slipway(models, tmp_path_factory):
    with Slipway(tmp_path_factory.mktemp("second"), HF_ENDPOINT=models.hub.url) as slipway:
        slipway.stand_in_predictor()
        yield slipway


@pytest.fixture(scope="module")
def released(second_release, slipway, models):
    fields = {
        "right_v1": {"model_repo": "acme/right"},
        "own_v1": {"model_repo": "acme/base", "formatter": {"chat_template": True}},
        "head_v1": {"model_repo": "acme/head"},
        "idle_v1": {"model_repo": "acme/head"},
        "mixed_v1": {"model_repo": models.mixed},
    }
    files = {name: slipway.submission(name=name, profile="none", **each) for name, each in fields.items()}
    with upgrade.before_the_upgrade(second_release, slipway):
        outputs = {name: slipway.json("up", file) for name, file in files.items()}
        slipway.run("deactivate", "idle_v1")
    return SimpleNamespace(files=files, outputs=outputs)


def is_same_model(folder, reference):
    with torch.no_grad():
        return torch.allclose(CAUSAL.from_pretrained(folder)(IDS).logits, reference(IDS).logits, atol=1e-4)


def downloaded(slipway, outputs, folder):
    store = open_store(outputs["model_uri"], slipway.s3())
    folder.mkdir()
    for entry in store.entries():
        (folder / entry.key).write_bytes(store.get(entry.key))
    return folder


def test_a_destination_that_it_filled_is_kept_only_if_it_is_right(
    second_release, slipway, models, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_ENDPOINT", models.hub.url)
    base = {"base": "acme/base", "base_revision": models.hub.repos["acme/base"].revisions["main"]}
    for name, how in (("right", "already finished"), ("head", "built")):
        repo, dest = f"acme/{name}", tmp_path / name
        command = [second_release.python, "-P", "-m", "quantize", repo, dest, "--profile", "none"]
        subprocess.run(command, env=slipway.environment, check=True, capture_output=True)
        assert not is_same_model(dest, models.trained)
        assert build(repo, str(dest), "none", revision=models.hub.repos[repo].revisions["main"], **base).how == how
    assert is_same_model(tmp_path / "head", models.trained)


@pytest.mark.parametrize("name", ["right_v1", "own_v1"])
def test_what_was_right_keeps_its_artifact_its_prompt_and_its_process(slipway, released, name):
    before, file = released.outputs[name], released.files[name]
    objects, processes = upgrade.artifact_objects(before, slipway.s3()), set(slipway.processes(PREDICTOR))
    upgrade.assert_previews_are_empty(slipway, name, file)
    for _ in range(2):
        assert upgrade.within(slipway.json("up", file), before) == before
    assert upgrade.artifact_objects(before, slipway.s3()) == objects
    assert set(slipway.processes(PREDICTOR)) == processes
    (preview,) = slipway.json("preview", file)
    assert any(line.startswith("Prompt:") and line.endswith('stop words "\\n"') for line in preview["findings"])


def test_a_new_stack_copies_only_a_sibling_that_is_right(slipway, released, models, tmp_path):
    wrong = slipway.json("up", slipway.submission("acme/head", "new_v1", profile="none"))
    assert is_same_model(downloaded(slipway, wrong, tmp_path / "new"), models.trained)
    slipway.run("up", slipway.submission("acme/base", "copy_v1", profile="none"))
    assert "copied from a sibling" in slipway.run("logs", "copy_v1").stdout
    slipway.run("destroy", "new_v1", "copy_v1")


@pytest.mark.parametrize("name", ["right_v1", "own_v1"])
def test_its_next_change_moves_it_to_an_engine_with_no_build_and_no_request_lost(slipway, released, name):
    before, file = released.outputs[name], released.files[name]
    files = read_manifest(open_store(before["model_uri"], slipway.s3())).files
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"model_name": "moved"}))
    with traffic(lambda: ask(before["url"])) as answers:
        moved = slipway.run("up", file)
    after = slipway.json("status", name)
    assert set(answers) == {before["revision"], after["revision"]} and "/_artifacts/" in after["model_uri"]
    assert "copied from a sibling" in moved.text and SAYS_SO not in moved.text
    assert read_manifest(open_store(after["model_uri"], slipway.s3())).files == files
    assert list(open_store(before["model_uri"], slipway.s3()).entries()) == []
    assert any(name in engine["submissions"] for engine in slipway.json("engines"))


def test_the_next_up_says_so_and_rebuilds_the_pinned_commits(slipway, released, models, tmp_path):
    models.hub.publish("acme/head", lora(tmp_path / "later", models.base, ["q_proj"], seed=2))
    models.hub.publish("acme/base", tiny_checkpoint(tmp_path / "later-base", seed=2))
    before, file = released.outputs["head_v1"], released.files["head_v1"]
    (preview,) = slipway.json("preview", file)
    assert preview["effects"][0]["kind"] == "build" and SAYS_SO in preview["warnings"][0]
    assert preview["changes"] == []
    assert SAYS_SO in slipway.run("up", file).text
    after = slipway.json("status", "head_v1")
    assert (after["url"], after["model_commit"]) == (before["url"], models.commit)
    assert is_same_model(downloaded(slipway, after, tmp_path / "head"), models.trained)
    assert list(open_store(before["model_uri"], slipway.s3()).entries()) == []
    (preview,) = slipway.json("preview", file)
    assert preview["outcome"] == "no changes" and SAYS_SO not in str(preview["warnings"])


def test_redeploy_rebuilds_it_too(slipway, released, models, tmp_path):
    assert SAYS_SO in slipway.run("redeploy", "idle_v1").text
    assert is_same_model(downloaded(slipway, slipway.json("status", "idle_v1"), tmp_path / "idle"), models.trained)
    (preview,) = slipway.json("preview", released.files["idle_v1"])
    assert preview["outcome"] == "no changes"


def test_an_adapter_beside_whole_weights_is_applied_now(slipway, released, models, tmp_path):
    assert SAYS_SO in slipway.run("up", released.files["mixed_v1"]).text
    artifact = downloaded(slipway, slipway.json("status", "mixed_v1"), tmp_path / "mixed")
    assert is_same_model(artifact, CAUSAL.from_pretrained(models.mixed))


def test_they_are_destroyed_whole(slipway, released):
    slipway.run("destroy", *released.files)
    slipway.assert_nothing_left()


def test_what_it_expired_stays_expired(second_release, slipway, models):
    file = slipway.submission(models.base, "old_v1", profile="none")
    slipway.platform(lifetimes={"deactivate_after": "1s", "destroy_inactive": "1s"})
    with upgrade.before_the_upgrade(second_release, slipway):
        before = slipway.json("up", file)
    for stage in ("inactive", "destroyed"):
        with upgrade.before_the_upgrade(second_release, slipway):
            time.sleep(1.5)
            slipway.run("expire", "--yes")
        assert slipway.json("preview", file)[0]["outcome"] == "no changes"
        if stage == "destroyed":
            assert slipway.json("up", file)["url"] is None
    assert slipway.json("redeploy", "old_v1")["revision"] == before["revision"]
    (preview,) = slipway.json("preview", file)
    assert (preview["changes"], preview["effects"], preview["outcome"]) == ([], [], "no changes")
    slipway.run("destroy", "old_v1")


def test_its_channel_and_journal_open_whole(second_release, slipway, models):
    slipway.platform()
    files = [slipway.submission(models.base, name, profile="none") for name in ("a_v1", "a_v2")]
    with upgrade.before_the_upgrade(second_release, slipway):
        slipway.run("up", *files, slipway.channel(a_v1=100))
        url = slipway.json("up", channel := slipway.channel(a_v1=60, a_v2=40))["url"]
        slipway.run("up", slipway.submission("acme/missing", "b_v1"), code=2)
        listed = [row for row in slipway.json("ls") if row["submission_id"] in ("a_v1", "a_v2", "b_v1", "prod")]
    rows = {row["submission_id"]: row for row in slipway.json("ls")}
    assert len(listed) == 4
    for row in listed:
        upgrade.assert_listed_alike(rows[row["submission_id"]], row)
    assert {each["outcome"] for each in slipway.json("preview", *files, channel)} == {"no changes"}
    assert "a member of the channel prod" in slipway.run("destroy", "a_v2", code=2).text
    with traffic(lambda: ask(url), clients=3, header="X-Slipway-Submission") as answers:
        outputs = slipway.json("rollback", channel)
    assert set(answers) == {"a_v1", "a_v2"} and slipway.json("status", "prod")["members"]["a_v1"]["requests"]
    assert "traffic:" not in slipway.run("up", channel).stderr
    slipway.reboot()
    assert slipway.json("up", *files, channel)[-1]["url"] == url and len(slipway.processes("-m router")) == 1
    assert len(slipway.processes("targets.local.proxy")) == 2
    assert (outputs["url"], outputs["traffic"], ask(url).status_code) == (url, {"a_v1": 100}, 200)
    slipway.run("destroy", "prod", "a_v1", "a_v2")
    slipway.assert_nothing_left()
