"""The rules of an arena's file, and of a submission's own lifetimes."""

import time

import pytest

from arena.standings import Standing, Standings
from fleet.finished_entrants import reasons_to_finish
from fleet.leaderboard import Leaderboard
from stack_state.stacks import SubmissionStack
from submission.errors import RefusedError
from submission.platform import Platform
from submission.reading import parse_file
from submission.settings.arena import ArenaSettings

# Each has its rating, half its interval, and its battles.
FIELD = {
    "lucky": (1400, 500, 2),
    "best": (1200, 20, 900),
    "base": (1100, 20, 900),
    "close": (1070, 20, 600),
    "behind": (900, 60, 100),
    "unlucky": (600, 200, 5),
}


def finished(**rules):
    entries = [
        Standing(name, "r", rating, rating - half, rating + half, n) for name, (rating, half, n) in FIELD.items()
    ]
    entries += [Standing("behind", "older", 1500, 1490, 1510, 9000), Standing("unrated", "r")]
    names = [*FIELD, "unrated"]
    board = Leaderboard("prod", Standings(entries, 1), "base", {f"{name}@r": "entrant" for name in names})
    stack = SubmissionStack(None, 0, 0, "r", "url", "acme/m", "acme", since=time.time() - 7200)
    stacks = {name: stack for name in names if name != "base"}
    return set(reasons_to_finish(board, ArenaSettings(**rules), stacks))


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, set()),
        ({"drop_behind": True, "leaders": 1}, {"close", "behind"}),
        ({"drop_behind": True, "leaders": 2}, {"behind"}),
        ({"max_battles": 100}, {"behind"}),
        ({"max_battles": 600, "leaders": 1}, {"close"}),
        ({"max_age": "1h", "leaders": 2}, {"lucky", "close", "behind", "unlucky", "unrated"}),
        ({"max_age": "3h"}, set()),
    ],
)
def test_who_is_finished(rules, expected):
    assert finished(**rules) == expected


def channel(tmp_path, arena):
    return parse_file(f"channel: prod\ntraffic: {{a: 100}}\narena: {arena}", tmp_path / "prod.yaml")


def test_an_arena_as_people_write_it(tmp_path):
    arena = channel(tmp_path, "{entrants: New_*, share: 5%, max_age: , store_text: yes}").arena
    assert arena == ArenaSettings(entrants=["New_*"], share=5, store_text=True)
    assert arena.admits("new-model_v1") and not arena.admits("base_v1")
    assert channel(tmp_path, "").arena is None and channel(tmp_path, "{}").arena == ArenaSettings()


@pytest.mark.parametrize(
    ("arena", "words"),
    [
        ("{entrant: [a]}", "entrants"),
        ("{entrants: [*]}", "quot"),
        ("{entrants: 'a_v1, b_v1'}", "is not an id"),
        ("{retention: 1y}", "a number and a unit"),
        ("{retention: 91d}", "from 1m to 90d"),
        ("{share: 101}", "100"),
        ("{leaders: 0}", "1"),
        ("true", "arena"),
    ],
)
def test_a_mistake_in_an_arena_is_named(tmp_path, arena, words):
    with pytest.raises(RefusedError, match=words):
        channel(tmp_path, arena)


def test_a_submission_may_shorten_its_life_but_not_lengthen_it(tmp_path):
    platform = Platform(lifetimes={"deactivate_idle": "3d", "destroy_inactive": "30d"})
    text = "model_repo: a/b\nlifetimes: {deactivate_idle: 1w, deactivate_after: 2d, destroy_inactive: 36h}"
    file = parse_file(text, tmp_path / "a.yaml", platform)
    ages = platform.lifetimes.shortened_by(file.spec.lifetimes)
    assert ages.model_dump() == {"deactivate_idle": "3d", "deactivate_after": "2d", "destroy_inactive": "36h"}
    assert file.warnings == ("lifetimes.deactivate_idle is 1w, but this platform's 3d is shorter, and applies.",)
    with pytest.raises(RefusedError, match="protected"):
        parse_file("model_repo: a/b\nlifetimes: {protected: ['*']}", tmp_path / "a.yaml", platform)
