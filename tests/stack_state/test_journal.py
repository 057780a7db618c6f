import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stack_state.events import Event
from stack_state.journal import RETENTION_DAYS, Journal
from storage.store import open_store
from submission.errors import RefusedError, SlipwayError
from submission.spec import Spec


@pytest.fixture(params=["folder", "s3"])
def journal(request, tmp_path):
    if request.param == "folder":
        return Journal(open_store(str(tmp_path / "journal")))
    bucket, minio = request.getfixturevalue("bucket"), request.getfixturevalue("minio")
    return Journal(open_store(f"s3://{bucket}/_history/", minio))


def test_an_id_is_taken_once(journal):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(journal.reserve_id, ["m_v1"] * 8)) == 1
    assert journal.ids() == ["m_v1"]


def test_a_failure_takes_down_only_what_was_not_serving(journal):
    stack = journal.stack("m_v1")
    stack.record_failure(SlipwayError("too slow"))
    assert stack.status().state == "failed"
    stack.record_success("http://x", Spec(model_repo="a/b"))
    stack.record_failure(SlipwayError("too slow again"))
    status = stack.status()
    assert (status.state, status.reason, status.url) == ("deployed", "too slow again", "http://x")
    stack.record_teardown_start()
    stack.record_failure(SlipwayError("S3 is down"))
    assert (stack.status().state, stack.status().url) == ("failed", "")
    stack.record_teardown()
    assert (stack.status().state, stack.status().reason) == ("torndown", "")


def test_old_and_unreadable_events_go_but_an_id_stays_taken(journal):
    journal.reserve_id("m_v1")
    journal.stack("m_v1").write(Event(kind="log", text="new"))
    journal.stack("m_v1").write(Event(kind="log", text="old", time=time.time() - (RETENTION_DAYS + 1) * 86_400))
    journal.stack("m_v10").write(Event(kind="log", text="another's"))
    journal.store.put("m_v1/events/9999999999.json", b'{"kind": "of a later release"}')
    assert [event.text for event in journal.stack("m_v1").events()] == ["old", "new"]
    journal.delete_old_entries()
    assert [event.text for event in journal.stack("m_v1").events()] == ["new"]
    assert not journal.reserve_id("m_v1")


def test_two_backends_that_share_a_journal_do_not_mix(journal):
    ours, theirs = journal.stack("m_v1", "ours"), journal.stack("m_v1", "theirs")
    ours.record_success("http://x", Spec(model_repo="a/b"))
    assert theirs.status() is None
    for _ in range(20):
        theirs.record_failure(RefusedError("it is another's"))
    theirs.record_teardown()
    assert (ours.status().state, ours.status().reason) == ("deployed", "")
    assert (theirs.status().state, len(ours.events())) == ("torndown", 1)
    assert len(journal.stack("m_v1").status_events()) == 4, "what a listing reads stays small"
