import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet.state import Checked, Holding
from fleet.status import cannot_be_in_use, status_of
from storage.journal import BEGAN, CLAIMED, FAILED, REMOVED, REMOVING, TEARDOWN, Event
from submission.platform import Platform
from targets.site import Site

SITE = Site.of(Platform(), "m_v1", "backend")
SERVING = Holding(SITE, Checked("abcd1234", "http://x", "acme/m", "acme"), created=10, changed=20)
UNCHECKED = Holding(SITE, None, created=10, changed=20)
NAMES = [BEGAN, CLAIMED, FAILED, REMOVING, REMOVED, "deployed", "inactive", "failed", "pending", "torndown"]


def events(*names, since=100):
    texts = {FAILED: "too slow"}
    return [Event(kind="status", name=name, time=since + n, text=texts.get(name, "")) for n, name in enumerate(names)]


stories = st.lists(st.sampled_from(NAMES), max_size=8).map(lambda names: events(*names))


@given(stories, st.booleans())
def test_no_journal_changes_what_serves_or_its_age(story, at_work):
    status = status_of("m_v1", SERVING, story, at_work)
    assert (status.state, status.url, status.created, status.updated) == ("deployed", "http://x", 10, 20)
    assert (status.model_repo, status.developer_uid) == ("acme/m", "acme")


@given(stories, st.booleans(), st.sampled_from([None, UNCHECKED]))
def test_no_journal_makes_anything_serve_or_hides_what_the_backend_holds(story, at_work, holding):
    status = status_of("m_v1", holding, story, at_work)
    assert (status is None) == (not story and not holding)
    if status:
        assert status.state in (("pending", "failed") if holding else ("pending", "failed", "torndown"))
        assert status.url == ""


@pytest.mark.parametrize(
    ("holding", "story", "at_work", "state", "reason"),
    [
        (SERVING, events(FAILED), False, "deployed", "too slow"),
        (SERVING, events(FAILED, since=15), False, "deployed", ""),
        (SERVING, events(FAILED, "deployed"), False, "deployed", ""),
        (UNCHECKED, events(BEGAN, CLAIMED), True, "pending", ""),
        (UNCHECKED, events(BEGAN, CLAIMED), False, "failed", "Its update was killed."),
        (UNCHECKED, [], False, "failed", "No update has succeeded; its journal has expired."),
        (UNCHECKED, events("deployed", REMOVING, FAILED), False, "failed", f"{TEARDOWN}: too slow"),
        (None, events(BEGAN, CLAIMED, FAILED, REMOVED, FAILED), False, "failed", "too slow"),
        (None, events(BEGAN, FAILED, REMOVED), False, "torndown", "too slow"),
        (None, events("deployed", REMOVING, FAILED, REMOVED), False, "torndown", ""),
    ],
)
def test_the_journal_says_why(holding, story, at_work, state, reason):
    status = status_of("m_v1", holding, story, at_work)
    assert (status.state, status.reason) == (state, reason)


@pytest.mark.parametrize(
    ("names", "proved"),
    [
        ((BEGAN, CLAIMED, FAILED), True),
        (("deployed", REMOVING), True),
        ((), False),
        ((BEGAN, FAILED), False),
        ((CLAIMED, "deployed", BEGAN, FAILED), False),
        ((REMOVED, CLAIMED, "inactive"), False),
    ],
)
def test_what_proves_that_nothing_can_be_in_use(names, proved):
    assert cannot_be_in_use(events(*names)) == proved
