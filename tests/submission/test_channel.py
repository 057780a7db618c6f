import json
import operator
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.stress.live_traffic import live_traffic_problems
from fleet.channel_file import rewrite_shares
from submission.channel import ChannelSpec, incumbent_of, with_share
from submission.errors import RefusedError
from submission.reading import read_channel, read_file, read_platform
from submission.routing import SLOTS, assign_slots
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
        ("channel: prod\ntraffic: {a: 0.9, b: 0.1}", "must add up to 100, not 1"),
        ("channel: prod\ntraffic: {a: 99.999, b: 0.001}", "traffic.b is '0.001': must be 0, or at least 0.01"),
        ("channel: prod\ntraffic: {a: '99,5', b: '0,5'}", "traffic.a is '99,5': must be a number"),
        ("channel: prod\ntraffic: {a: 100}\nrollback_window: 24", "give a number and a unit"),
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
        (json.dumps({"channel": "prod", "traffic": {f"m{n}": 0.2 for n in range(501)}}), "may have 500"),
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


def test_shares_may_be_fractions_and_whole_ones_stay_whole(saved):
    file = saved("channel: prod\ntraffic:\n  a: 33.3%  # old\n  b: 33.3\n  c: 33.3\n")
    assert read_channel(file).traffic == dict.fromkeys("abc", 33.3)
    rewrite_shares(file, wanted := ChannelSpec(channel="prod", traffic={"a": 0.5, "b": 66.0, "c": 33.5}))
    assert file.read_text() == "channel: prod\ntraffic:\n  a: 0.5%  # old\n  b: 66\n  c: 33.5\n"
    assert '"traffic":{"a":0.5,"b":66,"c":33.5}' in wanted.model_dump_json()


@st.composite
def splits(draw, names="abcde"):
    bounds = [0, *sorted(draw(st.lists(st.integers(0, SLOTS), max_size=len(names) - 1))), SLOTS]
    return {name: (end - start) / 100 for name, (start, end) in zip(draw(st.permutations(names)), pairwise(bounds))}  # noqa: B905


@given(splits(), st.integers(1, SLOTS))
def test_a_new_share_comes_from_the_incumbent_alone(traffic, hundredths):
    incumbent = incumbent_of(traffic, "new")
    after = with_share(traffic, "new", hundredths / 100, incumbent)
    assert traffic[incumbent] == max(traffic.values()) and after["new"] == min(hundredths / 100, traffic[incumbent])
    assert all(after[name] == had for name, had in traffic.items() if name != incumbent)
    assert ChannelSpec(channel="prod", traffic=after).traffic == after


def owners(slots):
    found = {slot: name for name, ranges in slots.items() for start, end in ranges for slot in range(start, end)}
    assert len(found) == sum(end - start for ranges in slots.values() for start, end in ranges) == SLOTS
    return [found[slot] for slot in range(SLOTS)]


@settings(max_examples=40)
@given(st.lists(splits(), min_size=2, max_size=5))
def test_a_change_of_shares_moves_only_as_many_users_as_it_must(history):
    slots = assign_slots(history[0], {})
    for before, after in pairwise(history):
        earlier, slots = owners(slots), assign_slots(after, slots)
        assert Counter(owners(slots)) == +Counter({name: round(100 * share) for name, share in after.items()})
        moved = sum(map(operator.ne, earlier, owners(slots)))
        assert moved == round(100 * sum(max(0, had - after.get(name, 0)) for name, had in before.items()))


def test_going_back_from_a_promotion_returns_every_user():
    slots = first = assign_slots(original := {"a": 80, "b": 10, "c": 10}, {})
    for step in (25, 50, 90):
        slots = assign_slots(with_share(original, "b", step, "a"), slots)
    assert owners(assign_slots(original, slots)) == owners(first)


def test_thirds_and_500_members_fill_the_slots():
    assert sorted(Counter(owners(assign_slots(dict.fromkeys("abc", 33.3), {}))).values()) == [3333, 3333, 3334]
    assert set(Counter(owners(assign_slots({f"m{n}": 0.2 for n in range(500)}, {}))).values()) == {20}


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
