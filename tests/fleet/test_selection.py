from pathlib import Path

import pytest

from fleet.changes.selection import display_path, select_files
from submission import reading
from submission.errors import RefusedError
from tests.cli.repository import commit, git

ODD_NAME = 's/-$(echo x) "é"\n*.yaml'


def file(name, more=""):
    return f"model_repo: acme/{name}\n{more}"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    files = {"s/a.yaml": file("a"), "s/deep/b.yml": file("b").encode("utf-16"), "s/README.md": "-", "s/.x.yaml": "-"}
    commit(tmp_path, {**files, "s/platform.yaml": "{}", "other.yaml": file("other")})
    git(tmp_path, "tag", "base")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def outcome(*paths, since="base"):
    selection = select_files([Path(path) for path in paths or ["s"]], since, Path("s/platform.yaml"))
    files = [display_path(each.path) + ("!" if each.error else "") for each in selection.files]
    return files, [removed.content.submission_id for removed in selection.removed]


def test_a_folder_means_its_submission_files_each_once(repo):
    assert outcome("s", "s/a.yaml", "./s/../s", since=None) == (["s/a.yaml", "s/deep/b.yml"], [])
    assert outcome() == ([], [])


def test_added_edited_and_deleted_files_whatever_their_names(repo):
    commit(repo, {ODD_NAME: file("odd"), "s/deep/b.yml": None, "other.yaml": None})
    (repo / "s/a.yaml").write_text(file("a", "profile: fp8"))
    (repo / "s/untracked.json").write_text('{"model_repo": "acme/u"}')
    assert outcome() == ([ODD_NAME, "s/a.yaml", "s/untracked.json"], ["acme-b_v1"])


def test_a_rename_tears_nothing_down_and_a_new_id_does(repo):
    commit(repo, {"s/a.yaml": None, "s/moved.yaml": file("a"), "s/deep/b.yml": file("b", "submission_id: b_v2")})
    assert outcome() == (["s/deep/b.yml", "s/moved.yaml"], ["acme-b_v1"])


def test_a_file_that_breaks_keeps_its_stack(repo):
    commit(repo, {"s/a.yaml": "model_repo: ["})
    assert outcome() == (["s/a.yaml!"], [])


def test_a_new_file_may_not_take_the_id_of_an_unchanged_one(repo):
    commit(repo, {"s/thief.yaml": file("c", "submission_id: acme-a_v1")})
    assert outcome() == (["s/a.yaml!", "s/thief.yaml!"], [])
    assert (
        "s/a.yaml and s/thief.yaml have the same id, acme-a_v1"
        in select_files([Path("s")], "base", None).files[0].error
    )


def test_what_came_and_went_in_between_still_counts(repo):
    commit(repo, {"s/brief.yaml": file("brief"), "s/bad.yaml": "[", "s/a.yaml": file("a", "profile: fp8")})
    commit(repo, {"s/brief.yaml": None, "s/bad.yaml": None, "s/a.yaml": file("a")})
    assert outcome() == (["s/a.yaml"], ["acme-brief_v1"])


@pytest.mark.parametrize("name", ["s/platform.yaml", "chats.jsonl"])
def test_changed_settings_concern_every_file(repo, name):
    commit(repo, {name: "gate: {}"})
    assert outcome() == (["s/a.yaml", "s/deep/b.yml"], [])


def test_a_deleted_file_is_found_without_since(repo):
    commit(repo, {"s/deep/b.yml": None})
    commit(repo, {})
    (repo / "s/a.yaml").unlink()
    assert outcome("s/a.yaml", "s/deep/b.yml", "s/typo.yaml", since=None) == (
        ["s/typo.yaml!"],
        ["acme-a_v1", "acme-b_v1"],
    )


def test_the_last_file_takes_its_folder_along(repo, monkeypatch):
    commit(repo, {"s/deep/b.yml": None})
    monkeypatch.chdir(repo / "s")
    assert outcome("deep") == ([], ["acme-b_v1"])
    assert outcome("depe") == (["depe!"], [])


def test_a_deleted_files_folder_is_looked_for_beside_it(repo):
    commit(repo, {"s/local.yaml": "model_repo: weights/mine", "s/weights/mine/README.md": "-"})
    commit(repo, {"s/local.yaml": None})
    assert outcome() == ([], ["mine_v1"])


@pytest.mark.parametrize("since", ["0" * 40, "--output=x"])
def test_an_unknown_commit_is_refused(repo, since):
    with pytest.raises(RefusedError, match="git knows no commit"):
        outcome(since=since)


def test_outside_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert outcome("gone.yaml", since=None) == (["gone.yaml!"], [])
    with pytest.raises(RefusedError, match="git cannot read the history"):
        outcome(".")


def successors():
    return {
        removed.content.submission_id: [file.name for file in removed.successors]
        for removed in select_files([Path("s")], "base", Path("s/platform.yaml")).removed
    }


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"s/a.yaml": file("z")}, ["acme-z_v1"]),
        ({"s/a.yaml": None, "s/next.yaml": file("a", "submission_id: acme-a_v2")}, ["acme-a_v2"]),
        ({"s/a.yaml": None, "s/deep/a_v2.yml": file("z")}, ["acme-z_v1"]),
        ({"s/a.yaml": None, "s/next.yaml": file("a", "profile: [")}, ["s/next.yaml"]),
        ({"s/a.yaml": None, "s/z.yaml": file("z"), "s/y.yaml": file("ab", "profile: [")}, []),
    ],
    ids=["the same file", "the next version", "the next file name", "renamed and broken", "strangers"],
)
def test_what_takes_a_removed_submissions_place(repo, change, expected):
    commit(repo, change)
    assert successors() == {"acme-a_v1": expected}


def test_an_unforeseen_error_is_its_own_files_alone_also_in_history(repo, monkeypatch):
    commit(repo, {"s/odd.yaml": file("odd", "# stumble")})
    commit(repo, {"s/odd.yaml": file("odd", "# stumble again"), "s/a.yaml": None})
    parse = reading.parse_document
    monkeypatch.setattr(
        reading, "parse_document", lambda text, *more: {}[1] if "stumble" in text else parse(text, *more)
    )
    assert outcome() == (["s/odd.yaml!"], ["acme-a_v1"])
    assert (
        "s/odd.yaml: Slipway did not foresee this: KeyError"
        in select_files([Path("s/odd.yaml")], None, None).files[0].error
    )


def test_a_loop_of_links_is_its_own_files_fault(repo):
    (repo / "s/loop.yaml").symlink_to("loop.yaml")
    assert outcome() == (["s/loop.yaml!"], [])
