import pytest
from hypothesis import given
from hypothesis import strategies as st

from stack_state.events import (
    FIRST_UPDATE_STARTED,
    NAME_CLAIMED,
    TEARDOWN_FINISHED,
    TEARDOWN_STARTED,
    UPDATE_FAILED,
    Event,
)
from stack_state.site import Site
from stack_state.stacks import SubmissionStack, UnfinishedStack
from stack_state.status import TEARDOWN_UNFINISHED, cannot_be_in_use, current_status
from submission.platform import Platform

SITE = Site.for_stack(Platform(), "m_v1", "backend")
SERVING = SubmissionStack(SITE, 10, 20, "abcd1234", "http://x", "acme/m", "acme")
UNFINISHED = UnfinishedStack(SITE, created=10, changed=20)
NAMES = [
    FIRST_UPDATE_STARTED,
    NAME_CLAIMED,
    UPDATE_FAILED,
    TEARDOWN_STARTED,
    TEARDOWN_FINISHED,
    "deployed",
    "inactive",
    "failed",
    "pending",
    "torndown",
]


def events(*names, since=100):
    texts = {UPDATE_FAILED: "too slow"}
    return [Event(kind="status", name=name, time=since + n, text=texts.get(name, "")) for n, name in enumerate(names)]


stories = st.lists(st.sampled_from(NAMES), max_size=8).map(lambda names: events(*names))


@given(stories, st.booleans())
def test_no_journal_changes_what_serves_or_its_age(story, is_updating):
    status = current_status("m_v1", SERVING, story, is_updating)
    assert (status.state, status.url, status.created, status.updated) == ("deployed", "http://x", 10, 20)
    assert (status.model_repo, status.developer_uid) == ("acme/m", "acme")


@given(stories, st.booleans(), st.sampled_from([None, UNFINISHED]))
def test_no_journal_makes_anything_serve_or_hides_what_the_backend_holds(story, is_updating, stack):
    status = current_status("m_v1", stack, story, is_updating)
    assert (status is None) == (not story and not stack)
    if status:
        assert status.state in (("pending", "failed") if stack else ("pending", "failed", "torndown"))
        assert status.url == ""


@pytest.mark.parametrize(
    ("stack", "story", "is_updating", "state", "reason"),
    [
        (SERVING, events(UPDATE_FAILED), False, "deployed", "too slow"),
        (SERVING, events(UPDATE_FAILED, since=15), False, "deployed", ""),
        (SERVING, events(UPDATE_FAILED, "deployed"), False, "deployed", ""),
        (UNFINISHED, events(FIRST_UPDATE_STARTED, NAME_CLAIMED), True, "pending", ""),
        (UNFINISHED, events(FIRST_UPDATE_STARTED, NAME_CLAIMED), False, "failed", "Its update was killed."),
        (UNFINISHED, [], False, "failed", "No update has succeeded; its journal has expired."),
        (
            UNFINISHED,
            events("deployed", TEARDOWN_STARTED, UPDATE_FAILED),
            False,
            "failed",
            f"{TEARDOWN_UNFINISHED}: too slow",
        ),
        (
            None,
            events(FIRST_UPDATE_STARTED, NAME_CLAIMED, UPDATE_FAILED, TEARDOWN_FINISHED, UPDATE_FAILED),
            False,
            "failed",
            "too slow",
        ),
        (None, events(FIRST_UPDATE_STARTED, UPDATE_FAILED, TEARDOWN_FINISHED), False, "torndown", "too slow"),
        (None, events("deployed", TEARDOWN_STARTED, UPDATE_FAILED, TEARDOWN_FINISHED), False, "torndown", ""),
    ],
)
def test_the_journal_says_why(stack, story, is_updating, state, reason):
    status = current_status("m_v1", stack, story, is_updating)
    assert (status.state, status.reason) == (state, reason)


@pytest.mark.parametrize(
    ("names", "proved"),
    [
        ((FIRST_UPDATE_STARTED, NAME_CLAIMED, UPDATE_FAILED), True),
        (("deployed", TEARDOWN_STARTED), True),
        ((), False),
        ((FIRST_UPDATE_STARTED, UPDATE_FAILED), False),
        ((NAME_CLAIMED, "deployed", FIRST_UPDATE_STARTED, UPDATE_FAILED), False),
        ((TEARDOWN_FINISHED, NAME_CLAIMED, "inactive"), False),
    ],
)
def test_what_proves_that_nothing_can_be_in_use(names, proved):
    assert cannot_be_in_use(events(*names)) == proved
