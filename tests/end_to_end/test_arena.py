"""An arena over real predictors of a tiny model, from its first entrant to its teardown. The tests run in order.

The voters are simulated. They know each submission by the length of its replies, and prefer the longer.
"""

import json

import openai
import pytest
import requests

from submission.reading import read_channel
from tests.support.minio import wait_until
from tests.support.slipway import CONVERSATION, Slipway, ask

KEYED, WHO = {"Authorization": "Bearer shared"}, "X-Slipway-Submission"
LENGTHS = {"base_v1": 6, "new_good": 24, "new_bad": 1, "other_v1": 8}
ARENA = {"entrants": ["new-*"], "drop_behind": True, "leaders": 1, "store_text": True}


@pytest.fixture(scope="module")
def slipway(tmp_path_factory, tiny):
    with Slipway(tmp_path_factory.mktemp("arena"), SLIPWAY_API_KEY="shared") as made:
        made.platform(serving_classes=[{"name": "one", "price_per_hour": 60}])
        sizes = {name: {"max_output_tokens": n, "min_tokens": n, "best_of": 1} for name, n in LENGTHS.items()}
        made.files = {name: made.submission(tiny, name, sizes[name]) for name in LENGTHS}
        first = [made.files[name] for name in ("base_v1", "new_bad", "other_v1")]
        made.url = made.json("up", *first, made.channel(base_v1=100))[-1]["url"]
        made.origin = made.url.partition("/v1")[0]
        yield made


def post(slipway, route, body):
    return requests.post(f"{slipway.origin}/v1/{route}", json=body, headers=KEYED, timeout=120)


def play(slipway, users):
    for user in users:
        battle = post(slipway, "battles", CONVERSATION | {"user": f"voter {user}"}).json()
        first, second = (len(each["text"]) for each in battle["replies"])
        assert post(slipway, "feedback", {"id": battle["id"], "winner": int(second > first)}).ok


def roles(slipway):
    return {each["submission_id"]: each["role"] for each in slipway.json("leaderboard", "prod")["entries"]}


def test_a_running_channel_gets_an_arena_with_the_submissions_that_match(slipway):
    assert "has no arena" in post(slipway, "battles", CONVERSATION).text
    assert "has no arena" in slipway.run("leaderboard", "prod", code=2).text
    assert slipway.json("up", slipway.channel(arena=ARENA, base_v1=100))["url"] == slipway.url
    assert roles(slipway) == {"base_v1": "incumbent", "new_bad": "entrant"}
    assert "No battle has a vote yet." in slipway.run("leaderboard", "prod").stdout
    assert requests.post(f"{slipway.origin}/v1/battles", json=CONVERSATION).status_code == 401


def test_a_submission_enters_under_plain_pulumi_and_gets_no_ordinary_traffic(slipway):
    slipway.pulumi("stack", "init", "new_good")
    slipway.pulumi("config", "set", "submission", slipway.files["new_good"])
    slipway.pulumi("up", "--yes", "--skip-preview")
    assert roles(slipway)["new_good"] == "entrant" and "has 2 entrants" in slipway.run("status", "prod").stdout
    assert {ask(slipway.url, headers=KEYED).headers[WHO] for _ in range(5)} == {"base_v1"}
    assert slipway.json("promote", "prod", "new_good", "--require-win", code=2)["code"] == "not_proven"
    assert "is not in the arena" in slipway.run("promote", "prod", "other_v1", "--require-win", code=2).text
    assert "Nothing is promoted" in slipway.run("promote", "prod", "--leader").stdout


def test_votes_and_thumbs_make_the_leaderboard(slipway):
    play(slipway, range(150))
    with openai.OpenAI(base_url=f"{slipway.origin}/v1", api_key="shared") as client:
        chat = {"model": "prod", "messages": [{"role": "user", "content": "Hi"}]}
        (streamed,) = {chunk.id for chunk in client.chat.completions.create(**chat, stream=True)}
        for reply_id, rating in ((client.chat.completions.create(**chat).id, "up"), (streamed, "retry")):
            assert post(slipway, "feedback", {"id": reply_id, "rating": rating}).ok
    board = slipway.json("leaderboard", "prod", "--html", slipway.folder / "board.html")
    good, base, bad = board["entries"]
    assert [each["submission_id"] for each in (good, base, bad)] == ["new_good", "base_v1", "new_bad"]
    assert board["votes"] == 150 and good["low"] > bad["high"] and good["against_incumbent"]["has_won"]
    assert (base["thumbs_up"], base["retries"]) == (1, 1) and good["cost"] == pytest.approx(60 * good["gpu_hours"])
    assert good["revision"] == slipway.json("status", "new_good")["revision"]
    assert "new_good" in (slipway.folder / "board.html").read_text()
    slipway.board = board


def test_usage_counts_real_requests_and_splits_the_engine(slipway):
    direct = ask(slipway.json("status", "other_v1")["url"], headers=KEYED).json()["predictions"][0]["usage"]

    def by_submission():
        return {each["submission_id"]: each for each in slipway.json("usage")["entries"]}

    found = wait_until(lambda: (now := by_submission())["other_v1"]["requests"] and now)
    assert {key: found["other_v1"][key] for key in ("requests", *direct)} == {"requests": 1, **direct}
    good = slipway.board["entries"][0]
    assert (found["new_good"]["requests"], found["new_good"]["completion_tokens"]) == (
        good["battles"],
        24 * good["battles"],
    )
    (engine,), (developer,) = (slipway.json("usage", "--by", by)["entries"] for by in ("engine", "developer"))
    assert engine["requests"] == developer["requests"] == 2 * 150 + 5 + 2 + 1 and developer["developer_uid"] == "local"
    assert "COST" in (shown := slipway.run("usage")).stdout and "warning" not in shown.stderr
    assert "give an age" in slipway.run("usage", "--since", "yesterday", code=2).text


def test_the_pairs_are_exported(slipway):
    def exported():
        return [json.loads(line) for line in slipway.run("export", "prod").stdout.splitlines()]

    pairs = wait_until(lambda: len(found := exported()) > 140 and found)
    assert all(len(each["chosen"][0]["content"]) >= len(each["rejected"][0]["content"]) for each in pairs)
    assert pairs[0]["prompt"][-1] == {"role": "user", "content": CONVERSATION["chat_history"][0]["message"]}


def test_the_leader_is_promoted_and_the_loser_expires_and_keeps_its_rating(slipway):
    assert "has not beaten base_v1: by each" in slipway.run("promote", "prod", "new_bad", "--require-win", code=2).text
    assert [each["submission_id"] for each in slipway.json("expire")] == ["new_bad"]
    promoted = slipway.json("promote", "prod", "--leader", "--steps", "100", "--min-requests", "0")
    assert promoted["traffic"] == {"new_good": 100} and read_channel(slipway.folder / "prod.yaml").arena.store_text
    assert "new_bad was deactivated: it is clearly behind new_good in the arena" in slipway.run("expire", "-y").stdout
    assert roles(slipway) == {"new_good": "incumbent", "base_v1": "left", "new_bad": "left"}
    assert post(slipway, "battles", CONVERSATION).status_code == 503


def test_a_new_revision_starts_anew_and_an_entrant_can_be_destroyed(slipway, tiny):
    slipway.run("up", slipway.submission(tiny, "new_bad", {"top_k": 3}, lifetimes={"deactivate_after": "1s"}))
    entries = [each for each in slipway.json("leaderboard", "prod")["entries"] if each["submission_id"] == "new_bad"]
    assert [(each["role"], each["rating"] is None) for each in entries] == [("left", False), ("entrant", True)]
    play(slipway, [0])
    (due,) = slipway.json("expire")
    assert due["submission_id"] == "new_bad" and "it was deployed" in due["reason"]
    slipway.run("destroy", "new_bad")
    assert slipway.json("leaderboard", "prod")["votes"] == 151 and roles(slipway)["new_bad"] == "left"


def test_destroy_leaves_no_event(slipway):
    slipway.run("destroy", "prod", "base_v1", "new_good", "other_v1")
    slipway.assert_nothing_left()
    assert len(slipway.json("usage")["entries"]) >= 4
