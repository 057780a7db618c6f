import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.stress.live_traffic import live_traffic_problems
from fleet.channel_file import rewrite_shares
from submission.channel import ChannelSpec, with_share
from submission.errors import RefusedError
from submission.reading import read_channel, read_file, read_platform
from submission.settings.gate import Gate
from submission.settings.lifetimes import Capacity
from tests.submission.test_reading import SAVERS


@pytest.fixture
def saved(tmp_path):
    def save(content, name="prod.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(
    "text",
    [
        "channel: prod\ntraffic: {a_v1: 90, 007: 10}\n",
        "channel: prod\ntraffic:\n  a_v1: 90%\n  007: 10 %\nreplicas:\n",
        "channel: prod\ntraffic: {'a_v1': 90, '007': 10.0}\n",
        '{"channel": "prod", "traffic": {"a_v1": 90, "007": 10}}',
    ],
)
def test_every_way_of_writing_a_channel_reads_the_same_and_can_be_rewritten(saved, text, saver):
    file = saved(SAVERS[saver](text))
    assert read_channel(file) == ChannelSpec(channel="prod", traffic={"a_v1": 90, "007": 10})
    rewrite_shares(file, wanted := ChannelSpec(channel="prod", traffic={"007": 50, "no": 50}))
    assert read_channel(file) == wanted


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("channel: prod\ntraffic: {a: 90, b: 20}", "must add up to 100, not 110"),
        ("channel: prod\ntraffic: {a: 0.9, b: 0.1}", "traffic.a is '0.9': must be a whole number"),
        ("channel: prod\ntraffic: {a: 110, b: -10}", "traffic.b is '-10'"),
        ("channel: prod\ntraffic: {a: 50, a: 50}", "a is given twice"),
        ("channel: prod\ntraffic: {a_v1: 50, A-V1: 50}", "has a_v1 and A-V1, which name one submission"),
        ("channel: prod\ntraffic: {A/b: 100}", "lower-case letters"),
        ("channel: prod\ntraffic: [a, b]", "must be `key: value` pairs"),
        ("channel: prod\ntraffic: {prod: 100}", "cannot be a member of itself"),
        ("channel: platform\ntraffic: {a: 100}", "the platform's own stack"),
        ("channel: prod\ntrafic: {a: 100}", "did you mean traffic?"),
        ("traffic: {a: 100}", "channel is required"),
        ("channel: prod\ntraffic: {a: 100}\nreplicas: {min: 3, max: 2}", "below min"),
        ("channel: prod\ntraffic: {a: 30, b: 10, c: 10, d: 10, e: 10, f: 10, g: 10, h: 10}", "may have 7"),
    ],
)
def test_a_wrong_channel_names_the_cause(saved, text, cause):
    with pytest.raises(RefusedError) as caught:
        read_channel(saved(text))
    assert cause in str(caught.value)


def test_members_are_found_in_any_spelling_and_a_rewrite_keeps_the_files_own(saved):
    file = saved("channel: prod\ntraffic:\n  A-V1: 90  # the old one\n  b_v1: 10\n")
    spec = read_channel(file)
    assert spec.with_spellings(["a_v1", "b-v1", "b_v1", "a_v10"]).traffic == {"a_v1": 90, "b_v1": 10}
    assert spec.has_member("a_v1") and not spec.has_member("a_v10")
    rewrite_shares(file, ChannelSpec(channel="prod", traffic={"a_v1": 40, "b_v1": 60}).with_spellings(spec.traffic))
    assert file.read_text() == "channel: prod\ntraffic:\n  A-V1: 40  # the old one\n  b_v1: 60\n"


def test_a_submission_with_a_field_called_channel_is_still_a_submission(saved):
    assert read_file(saved("model_repo: a/b\nchannel: beta\n")).submission_id == "a-b_v1"


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (
            "p.yaml",
            "# app\nchannel: p\ntraffic: {a: 90, b: 10}  # now\n",
            "# app\nchannel: p\ntraffic: {b: 60, c: 40}  # now\n",
        ),
        (
            "p.yaml",
            "traffic:\r\n  a: 90 # old\r\n  b: 10% # new\r\n\r\nchannel: p # app\r\n",
            "traffic:\r\n  b: 60% # new\r\n  c: 40\r\n\r\nchannel: p # app\r\n",
        ),
        ("p.json", '{"channel": "p", "traffic": {"a": 100}}', '{"channel": "p", "traffic": {"b": 60, "c": 40}}'),
        (
            "p.json",
            '{\n\t"channel": "p",\n\t"traffic": {"a": 100}}',
            json.dumps({"channel": "p", "traffic": {"b": 60, "c": 40}}, indent=2) + "\n",
        ),
    ],
)
def test_rewriting_changes_only_the_shares(saved, name, before, after):
    rewrite_shares(file := saved(before, name), ChannelSpec(channel="p", traffic={"b": 60, "c": 40}))
    assert file.read_bytes().decode() == after


@given(st.lists(st.integers(0, 100), max_size=4), st.integers(1, 100))
def test_a_new_share_leaves_the_others_their_proportions(cuts, share):
    bounds = [0, *sorted(cuts), 100]
    traffic = {f"m{n}": bounds[n + 1] - bounds[n] for n in range(len(bounds) - 1)}
    after = with_share(traffic, "new", share)
    assert (sum(after.values()), after["new"]) == (100, share)
    assert all(abs(after.get(name, 0) - had * (100 - share) / 100) < 1 for name, had in traffic.items())
    assert share < 100 or {name for name in after if name != "new"} == {n for n, had in traffic.items() if not had}


def test_real_requests_are_held_to_the_gates_budgets():
    gate, fast = Gate(max_error_rate=0.1, latency={"p90": 4}), {3: 0, 5: 18, float("inf"): 20}
    assert (
        live_traffic_problems(gate, {200: 20, 400: 50, 499: 9, 503: 1, 429: 1}, fast)
        == live_traffic_problems(gate, {}, {})
        == []
    )
    assert "3 of its 23 real requests" in live_traffic_problems(gate, {200: 20, 500: 2, 429: 1}, fast)[0]
    assert "3 of its 20 real replies took more than 5 s" in live_traffic_problems(gate, {200: 20}, fast | {5: 17})[0]


def test_a_cap_names_who_holds_the_places_and_lets_them_update():
    capacity, live = Capacity(endpoints=3, endpoints_per_developer=2), {"a1": "ann", "a2": "ann"}
    assert "allows 2 for ann" in (text := capacity.refusal("a3", "ann", live)) and "held by a1, a2." in text
    assert capacity.refusal("a2", "ann", live) is capacity.refusal("b1", "bo", live) is None
    assert "allows 3 (capacity.endpoints). The places are held by a1, a2, b1." in capacity.refusal(
        "b2", "bo", live | {"b1": "bo"}
    )


@pytest.mark.parametrize("age", ["3", "3 days", "-1d", "true", "[1d]"])
def test_a_lifetime_needs_a_unit(saved, age):
    with pytest.raises(RefusedError, match=r"lifetimes.deactivate_idle is .*give a number and a unit"):
        read_platform(saved(f"lifetimes: {{deactivate_idle: {age}}}"))
