"""The guarantees that `HfApi` does not give by itself."""

import logging

import pytest
from huggingface_hub import HfApi

from storage.hub import HubRepo
from storage.hub_api import hub_api
from submission.errors import RefusedError, SlipwayError
from tests.support.hub import TOKEN


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    for name in "abcde":
        (tmp_path / "files" / name).write_text(name)
    return tmp_path / "files"


def test_the_token_does_not_follow_a_listing_to_another_host(hub, files):
    commit = hub.publish("acme/m", files, private=True)
    hub.page_size, hub.pages_url = 3, hub.cdn_url
    assert HubRepo("acme/m", TOKEN).files(commit, "") == dict.fromkeys("abcde", 1)
    assert [(each.host, each.authorization) for each in hub.requests] == [("hub", f"Bearer {TOKEN}"), ("cdn", None)]


def test_a_listing_does_not_wait_for_hours(hub, files):
    commit = hub.publish("acme/m", files)
    hub.fail(429, "/tree/", headers={"Retry-After": "7200"})
    with pytest.raises(SlipwayError, match="asks to retry in 7200 s"):
        HubRepo("acme/m", None).files(commit, "")


def test_too_many_files_are_refused(hub, files, monkeypatch):
    monkeypatch.setattr("storage.hub._MAX_ENTRIES", 4)
    with pytest.raises(RefusedError, match="too many files"):
        HubRepo("acme/m", None).files(hub.publish("acme/m", files), "")


@pytest.mark.parametrize("results", [[{"name": "m"}], "text", [{"name": "m", "results": [None]}]])
def test_malformed_evaluation_results_are_ignored(hub, files, results, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.publish("acme/m", files, cardData={"model-index": results, "base_model": "acme/base"})
    assert HubRepo("acme/m", None).info("main").quantized_from == "acme/base"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_mirror_may_leave_out_the_identifiers_that_slipway_does_not_read():
    def get_page(url):
        return ([{"type": "file", "path": "config.json", "size": 2}] if "/tree/" in url else {"sha": "c" * 40}), None

    with hub_api("http://127.0.0.1:1", get_page) as api:
        assert api.model_info("acme/m").sha == "c" * 40
        assert [(each.path, each.size) for each in api.list_repo_tree("acme/m")] == [("config.json", 2)]


def test_an_answer_that_no_hub_gives(hub, files):
    hub.publish("acme/m", files)
    hub.fail(200)
    with pytest.raises(SlipwayError, match="not one that a Hub gives"):
        HubRepo("acme/m", None).info("main")


def test_a_name_that_the_hub_forbids_is_not_found(hub):
    with pytest.raises(RefusedError, match="is not on the Hub"):
        HubRepo("acme/a--b", None).info("main")


def test_other_users_of_the_library_are_unaffected(hub, files):
    commit = hub.publish("acme/m", files, private=True)
    assert HubRepo("acme/m", TOKEN).info("main").commit == commit
    assert HfApi(hub.url, token=TOKEN).model_info("acme/m").sha == commit
