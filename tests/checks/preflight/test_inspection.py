"""Resolving commits, access to repos, and the cache of facts."""

import math
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from checks.preflight import inspect_model, resolve_commit
from storage import folder_source
from storage.source import open_source, read_range, read_small_file
from submission.errors import GatedRepoError, HiddenRepoError, RefusedError, SlipwayError
from submission.facts import ModelFacts
from submission.platform import Limits
from tests.support.hub import TOKEN

ALLOWED = Limits(private_repos=("acme/*",))


@pytest.fixture
def read_facts(tmp_path):
    return partial(inspect_model, profile="w8a16", role="model", limits=Limits(), token=None, cache=tmp_path / "cache")


def test_it_reads_headers_and_no_weights(hub, sizeable, read_facts):
    hub.page_size = 2
    commit = hub.publish("acme/m", sizeable, copy=False)
    facts = read_facts("acme/m", resolve_commit("acme/m", "main", None))
    assert (facts.commit, facts.layers, facts.heads, facts.kv_heads, facts.head_size) == (commit, 4, 16, 16, 64)
    assert facts.parameters == facts.source_bytes // 2 == 4 * (10 * 1024**2 + 2048) + 2 * 512 * 1024 + 1024
    assert hub.weight_bytes < 200_000
    assert ModelFacts.model_validate_json(facts.model_dump_json()) == facts


def test_a_commit_is_inspected_once_for_each_profile(hub, llama, read_facts):
    commit = hub.publish("acme/m", llama)
    first, smaller = read_facts("acme/m", commit), read_facts("acme/m", commit, profile="w4a16")
    hub.down = True
    assert read_facts("acme/m", commit) == first
    assert smaller.artifact_bytes < first.artifact_bytes
    with pytest.raises(SlipwayError, match="after 5 tries") as failure:
        read_facts("acme/m", commit, profile="fp8")
    assert failure.value.exit_code == 1


def test_a_damaged_or_unusable_cache_is_no_obstacle(llama, read_facts, tmp_path):
    first = read_facts(str(llama), commit := resolve_commit(str(llama), "main", None))
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_text('{"facts"')
    assert read_facts(str(llama), commit) == read_facts(str(llama), commit, cache=entry) == first
    assert str(tmp_path) not in first.model_dump_json()


def test_what_is_remembered_needs_no_heavy_import(hub, llama, read_facts, tmp_path):
    read_facts("acme/m", commit := hub.publish("acme/m", llama))
    program = f"""
import pathlib, sys
from checks.preflight import check_submission, inspect_model
from submission.platform import Platform
from submission.spec import Spec
def heavy(*names): return [name for name in ("torch", "transformers", "numpy", *names) if name in sys.modules]
options = dict(role="model", limits=Platform().limits, token=None, cache=pathlib.Path({str(tmp_path / "cache")!r}))
facts = inspect_model("acme/m", {commit!r}, profile="w8a16", **options)
check_submission(Spec(model_repo="acme/m"), Platform(), facts, None)
print(heavy("huggingface_hub", "requests", "tokenizers"))
inspect_model("acme/m", {commit!r}, profile="fp8", **options)
print(heavy())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["[]", "[]"]


def test_branches_tags_and_short_commits(hub, llama):
    old, new = hub.publish("acme/m", llama, revision="refs/pr/1"), hub.publish("acme/m", llama)
    assert [resolve_commit("acme/m", name, None) for name in ("main", "refs/pr/1", old[:8], old)] == [
        new,
        old,
        old,
        old,
    ]
    with pytest.raises(RefusedError, match="acme/m has no revision v9"):
        resolve_commit("acme/m", "v9", None)


def test_a_mirror_that_gives_no_reason_for_its_404(hub, llama):
    hub.publish("acme/m", llama)
    hub.fail(404, "/revision/")
    with pytest.raises(RefusedError, match="has no revision main"):
        resolve_commit("acme/m", "main", None)
    hub.fail(404, times=2)
    with pytest.raises(HiddenRepoError, match="is not on the Hub"):
        resolve_commit("acme/m", "main", None)


def test_a_mirror_that_describes_only_the_main_branch(hub, llama):
    old, new = hub.publish("acme/m", llama), hub.publish("acme/m", llama)
    for commit in (old, new):
        for route in ("revision", "tree"):
            hub.fail(404, f"/{route}/{commit}", times=math.inf)
    assert resolve_commit("acme/m", new, None) == new
    source = open_source("acme/m", new, None)
    assert source.commit == new and read_range(source, "config.json", 0, 1) == b"{"
    for ask in (resolve_commit, open_source):
        with pytest.raises(RefusedError, match=f"has no revision {old}"):
            ask("acme/m", old, None)


def test_a_private_repo_outside_the_allowlist_looks_missing_and_sees_no_token(hub, llama, read_facts):
    with pytest.raises(RefusedError, match="acme/m is not on the Hub, or is private") as missing:
        resolve_commit("acme/m", "main", TOKEN, Limits())
    commit = hub.publish("acme/m", llama, private=True)
    for attempt in (
        lambda: resolve_commit("acme/m", "main", TOKEN, Limits()),
        lambda: read_facts("acme/m", commit, token=TOKEN),
    ):
        with pytest.raises(RefusedError) as private:
            attempt()
        assert str(private.value) == str(missing.value)
    assert [request.authorization for request in hub.requests] == [None] * 3


def test_what_is_remembered_of_a_private_repo_stays_behind_the_allowlist(hub, llama, read_facts):
    commit = hub.publish("acme/m", llama, private=True)
    hub.publish("other/m", llama)
    assert (
        read_facts("acme/m", resolve_commit("acme/m", "main", TOKEN, ALLOWED), token=TOKEN, limits=ALLOWED).commit
        == commit
    )
    with pytest.raises(RefusedError, match="private_repos"):
        read_facts("acme/m", commit, token=TOKEN)
    with pytest.raises(RefusedError, match="other/m has no revision"):
        read_facts("other/m", commit, token=TOKEN)


def test_a_gated_repo_takes_the_token(hub, llama, read_facts):
    commit = hub.publish("meta/m", llama, gated=True)
    for token, remedy in ((None, "and set HF_TOKEN"), ("hf_other", "account of the token")):
        with pytest.raises(RefusedError, match=f"meta/m is gated. Accept its terms.*{remedy}"):
            resolve_commit("meta/m", "main", token, Limits())
    assert read_facts("meta/m", resolve_commit("meta/m", "main", f"{TOKEN}\n", Limits()), token=TOKEN).commit == commit


@pytest.mark.parametrize(("kind", "access"), [(GatedRepoError, "gated"), (HiddenRepoError, "private")])
@pytest.mark.parametrize("limits", [Limits(), ALLOWED])
def test_a_refused_access_is_known_by_its_type(hub, llama, read_facts, kind, access, limits):
    commit = hub.publish("acme/m", llama, **{access: True})
    for attempt in (
        lambda: resolve_commit("acme/m", "main", None, limits),
        lambda: read_facts("acme/m", commit, limits=limits),
    ):
        with pytest.raises(kind) as refusal:
            attempt()
        assert (refusal.value.repo, refusal.value.exit_code) == ("acme/m", 2)
    assert str(kind(str(refusal.value))) == str(refusal.value)


def test_a_mangled_token_is_not_shown(hub):
    with pytest.raises(RefusedError, match="Copy it again") as refusal:
        resolve_commit("acme/m", "main", "hf_first\nsecond")
    assert "hf_first" not in str(refusal.value) and not hub.requests


def test_one_small_file_of_either_kind_of_source(hub, llama):
    hub.publish("acme/m", llama)
    for source in ("acme/m", str(llama)):
        opened = open_source(source, "main", None)
        assert read_small_file(opened, "config.json") == (llama / "config.json").read_bytes()
        assert "../llama/config.json" not in opened.files


def test_a_folders_commit_is_its_checkpoints_content(llama, tmp_path):
    commit = resolve_commit(str(llama), "main", None)
    moved = shutil.copytree(llama, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "README.md").write_text("words")
    (moved / "submission.json").write_text("{}")
    assert resolve_commit(str(moved), commit[:7], None) == commit
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x01")
    with pytest.raises(RefusedError, match=f"does not hold revision {commit}: its content is now [0-9a-f]{{40}}"):
        resolve_commit(str(moved), commit, None)
    with pytest.raises(RefusedError, match=r"Cannot read .*gone: No such file"):
        resolve_commit(str(tmp_path / "gone"), "main", None)


def test_a_large_folders_digest_is_remembered_until_a_file_is_written(sizeable, tmp_path, monkeypatch):
    folder, hashed = shutil.copytree(sizeable, tmp_path / "copy"), []
    digest = folder_source.FolderSource._digest
    monkeypatch.setattr(folder_source, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(folder_source.FolderSource, "_digest", lambda self: hashed.append(1) or digest(self))
    commit = resolve_commit(str(folder), "main", None)
    assert (resolve_commit(str(folder), "main", None), len(hashed)) == (commit, 1)
    path = min(folder.glob("*.safetensors"))
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(10**6)
        file.write(b"edited")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert resolve_commit(str(folder), "main", None) != commit
