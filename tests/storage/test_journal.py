import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from storage.journal import KEPT_DAYS, Event, Journal
from storage.store import open_store
from submission.spec import Spec


@pytest.fixture(params=["folder", "s3"])
def journal(request, tmp_path):
    if request.param == "folder":
        return Journal(open_store(str(tmp_path / "journal")))
    bucket, minio = request.getfixturevalue("bucket"), request.getfixturevalue("minio")
    return Journal(open_store(f"s3://{bucket}/_history/", minio))


def test_an_id_is_taken_once(journal):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(journal.take, ["m_v1"] * 8)) == 1
    assert journal.ids() == ["m_v1"]


def test_a_failure_takes_down_only_what_was_not_serving(journal):
    journal.fail("m_v1", "too slow", refused=False)
    assert journal.status("m_v1").state == "failed"
    journal.succeed("m_v1", Spec(model_repo="a/b"), "http://x")
    journal.fail("m_v1", "too slow again", refused=False)
    status = journal.status("m_v1")
    assert (status.state, status.reason, status.url) == ("deployed", "too slow again", "http://x")
    journal.begin_teardown("m_v1")
    journal.fail("m_v1", "S3 is down", refused=False)
    assert (journal.status("m_v1").state, journal.status("m_v1").url) == ("failed", "")
    journal.tear_down("m_v1")
    assert (journal.status("m_v1").state, journal.status("m_v1").reason) == ("torndown", "")


def test_old_and_unreadable_events_go_but_an_id_stays_taken(journal):
    journal.take("m_v1")
    journal.write("m_v1", Event(kind="log", text="new"))
    journal.write("m_v1", Event(kind="log", text="old", time=time.time() - (KEPT_DAYS + 1) * 86_400))
    journal.write("m_v10", Event(kind="log", text="another's"))
    journal.store.put("m_v1/events/9999999999.json", b'{"kind": "of a later release"}')
    assert [event.text for event in journal.events("m_v1")] == ["old", "new"]
    journal.expire()
    assert [event.text for event in journal.events("m_v1")] == ["new"]
    assert not journal.take("m_v1")


def test_two_backends_that_share_a_journal_do_not_mix(journal):
    ours, theirs = Journal(journal.store, "ours"), Journal(journal.store, "theirs")
    ours.succeed("m_v1", Spec(model_repo="a/b"), "http://x")
    assert theirs.status("m_v1") is None
    for _ in range(20):
        theirs.fail("m_v1", "it is another's", refused=True)
    theirs.tear_down("m_v1")
    assert (ours.status("m_v1").state, ours.status("m_v1").reason) == ("deployed", "")
    assert (theirs.status("m_v1").state, len(ours.events("m_v1"))) == ("torndown", 1)
    assert len(journal.latest("m_v1")) == 4, "what a listing reads stays small"
