"""The arena's routes on a real router and a real MinIO. The contestants are stand-ins."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import requests

from arena.tickets import Ticket, Tickets
from storage.store import open_store
from submission.routing import ArenaSecret
from submission.settings.arena import ArenaSettings
from targets.channels import RouteMember
from tests.arena.stored import read_standings
from tests.support.contestant import running_contestant
from tests.support.minio import wait_until
from tests.support.router import Router
from tests.support.s3_proxy import running_s3_proxy

KEYED, WHO = {"Authorization": "Bearer key"}, "X-Slipway-Submission"
CHAT = {"model": "prod", "messages": [{"role": "user", "content": "a private message"}]}
INSTANCE = {"memory": "Be kind.", "chat_history": [{"sender": "User", "message": "a private message"}]}


@pytest.fixture
def arena(tmp_path, minio, bucket):
    with ExitStack() as stack:
        models = {name: stack.enter_context(running_contestant(name, "key")) for name in ("base", "new_a", "new_b")}
        proxy = stack.enter_context(running_s3_proxy(minio))

        def start(name="first", is_spool_durable=True, **settings):
            (folder := tmp_path / name).mkdir(exist_ok=True)
            (folder / "secret").write_text(ArenaSecret(key="secret", s3=asdict(proxy.access)).model_dump_json())
            state = {"arena": ArenaSettings(**settings), "events_bucket": bucket, "owner_id": "owner"}
            state["entrants"] = dict.fromkeys(models, RouteMember(share=0, backend=""))
            origins = {name: each.origin for name, each in models.items()}
            made = Router(folder, origins, {"base": 100}, is_spool_durable=is_spool_durable, **state)
            return stack.enter_context(made)

        yield SimpleNamespace(
            start=start, proxy=proxy, store=open_store(f"s3://{bucket}/_events/prod.owner", minio), **models
        )
        assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*/log"))


def post(router, route, body, headers=KEYED):
    return requests.post(f"{router.origin}/v1/{route}", json=body, headers=headers, timeout=60)


def texts(reply):
    assert reply.status_code == 200, reply.text
    return [each["text"] for each in reply.json()["replies"]]


def vote(router, winner=0, **fields):
    return post(router, "feedback", {"id": post(router, "battles", CHAT | fields).json()["id"], "winner": winner})


def stored_bytes(arena, tmp_path):
    files = (path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    return b"".join([*files, *(arena.store.get(entry.key) for entry in arena.store.entries())])


@pytest.mark.parametrize("body", [CHAT, INSTANCE, {"instances": [INSTANCE], "user": 7}, "Once upon"])
def test_a_battle_has_two_models_in_random_order_and_names_neither(arena, body):
    router = arena.start()
    replies = [post(router, "battles", body, KEYED | {WHO: "base"}) for _ in range(80)]
    assert len(set(map(tuple, map(texts, replies)))) == 6 and all(len(set(texts(each))) == 2 for each in replies)
    assert {tuple(each.json()) for each in replies} == {("id", "replies")}
    assert len({len(each.json()["id"]) for each in replies}) == 1
    assert {name for each in replies for name in each.headers} == {"Content-Type", "Content-Length", "Date", "Server"}


def test_any_replica_takes_a_vote_which_counts_once_and_stores_no_text(arena, tmp_path):
    first, second = arena.start(), arena.start("second", is_spool_durable=False)
    for number in range(30):
        reply = post(first, "battles", CHAT | {"user": f"user {number}@example.org"})
        winner = texts(reply).index("new_a") if "new_a" in texts(reply) else "tie"
        for router, choice in ((second, winner), (second, 0), (first, 1)):
            assert post(router, "feedback", {"id": reply.json()["id"], "winner": choice}).status_code == 200
    found = read_standings(arena.store, "base@0123abcd")
    assert (found.votes, found.entries[0].submission_id, found.entries[0].revision) == (30, "new_a", "0123abcd")
    assert found.entries[0].against_incumbent.losses == 0 < found.entries[0].against_incumbent.wins
    assert b"private" not in (stored := stored_bytes(arena, tmp_path)) and b"example.org" not in stored
    assert b'"format":1' in stored and "user" not in arena.base.bodies[0]


def test_text_is_stored_only_when_it_is_turned_on(arena, tmp_path):
    post(router := arena.start(store_text=True), "battles", INSTANCE | {"user": "zoe@example.org"})
    router.process.terminate()
    router.process.wait()
    (entry,) = arena.store.entries("texts/")
    prompt = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "a private message"}]
    assert json.loads(arena.store.get(entry.key))["prompt"] == prompt
    assert b"example.org" not in stored_bytes(arena, tmp_path)


def test_an_ordinary_reply_has_an_id_to_rate_it_by(arena):
    router = arena.start()
    whole, large = (post(router, "chat/completions", CHAT | {"repeat": count}) for count in (1, 100_000))
    assert large.json()["choices"][0]["message"]["content"] == "base" * 100_000
    predicted, streamed = router.ask(**KEYED), post(router, "chat/completions", CHAT | {"stream": True})
    *events, last = (line.removeprefix("data: ") for line in streamed.text.splitlines() if line)
    (stream_id,) = {json.loads(event)["id"] for event in events}
    ids = [whole.json()["id"], large.json()["id"], predicted.json()["id"], stream_id]
    assert ids == [each.headers["X-Slipway-Reply-Id"] for each in (whole, large, predicted, streamed)]
    assert (len(events), last, ids[0][:9]) == (3, "[DONE]", "chatcmpl-")
    for reply_id, rating in zip([*ids, ids[0]], ("up", "up", "down", "retry", "down"), strict=True):
        assert post(router, "feedback", {"id": reply_id, "rating": rating}).ok
    (entry,) = read_standings(arena.store).entries
    assert (entry.submission_id, entry.thumbs_up, entry.thumbs_down, entry.retries) == ("base", 2, 1, 1)


def test_bad_requests_are_refused_with_the_cause(arena):
    router = arena.start()
    battle, reply = post(router, "battles", CHAT).json()["id"], router.ask(**KEYED).json()["id"]
    old = Tickets("secret").seal("pred", Ticket(0, "base@r", issued=int(time.time()) - 8 * 86_400))
    for route, body, status, words in [
        ("battles", {}, 400, "with `messages`"),
        ("battles", [CHAT], 400, "with `messages`"),
        ("battles", CHAT | {"stream": True}, 400, "neither `stream` nor `n`"),
        ("battles", CHAT | {"user": {}}, 400, "must be a string"),
        ("battles", {"instances": ["a", "b"]}, 400, "exactly one"),
        ("feedback", {"winner": 0}, 400, "needs the `id`"),
        ("feedback", {"id": battle[:-2], "winner": 0}, 404, "not given out"),
        ("feedback", {"id": Tickets("other").seal("pred", Ticket(0, "base@r")), "rating": "up"}, 404, "not given out"),
        ("feedback", {"id": old, "rating": "up"}, 410, "too old"),
        *(("feedback", {"id": battle, "winner": each}, 400, "0, 1 or") for each in (2, True, "0", 0.5, None, [])),
        ("feedback", {"id": battle, "rating": "up"}, 400, "a battle's id"),
        *(("feedback", {"id": reply, **each}, 400, "a reply's id") for each in ({"winner": 0}, {"rating": ["up"]})),
        ("feedback", {"id": battle, "winner": 0, "note": "x" * 5000}, 413, "4,096 bytes"),
    ]:
        answer = post(router, route, body)
        assert answer.status_code == status and words in answer.json()["error"], (body, answer.text)
    for route in ("battles", "feedback"):
        for data in (b"", b"\xff{", b"[" * 4000):
            assert requests.post(f"{router.origin}/v1/{route}", data, headers=KEYED).status_code == 400
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert post(router, route, CHAT | {"id": battle, "winner": 0}, headers).status_code == 401
        assert requests.get(f"{router.origin}/v1/{route}").status_code == 405
    assert read_standings(arena.store).entries == []


@pytest.mark.parametrize("fault", ["fails", "is full", "refuses", "has another key", "hangs"])
def test_a_contestant_that_gives_no_reply_is_replaced(arena, fault):
    router = arena.start()
    arena.new_a.status = {"fails": 500, "is full": 429, "refuses": 400}.get(fault, 200)
    arena.new_a.key = "another" if fault == "has another key" else "key"
    if fault == "hangs":
        arena.new_a.thawed.clear()
    with ThreadPoolExecutor(8) as pool:
        pairs = pool.map(lambda _: frozenset(texts(post(router, "battles", CHAT))), range(16))
        assert set(pairs) == {frozenset(["base", "new_b"])}
    arena.new_b.status = 500
    refused = post(router, "battles", CHAT)
    assert refused.status_code == {"is full": 429, "refuses": 400}.get(fault, 503)
    assert fault == "refuses" or "new_" not in refused.text


def test_entrants_get_ordinary_traffic_only_by_their_share_and_with_the_key(arena):
    def assignment(router):
        with requests.Session() as session:
            return [router.ask(session, {"user": str(user)}, **KEYED).headers[WHO] for user in range(200)]

    assert set(assignment(arena.start())) == {"base"}
    before = assignment(router := arena.start("second", share=50))
    assert before == assignment(router) and all(30 < Counter(before)[name] < 70 for name in ("new_a", "new_b"))
    arena.new_a.key, arena.new_b.key = None, "another"
    assert {router.ask().status_code for _ in range(30)} == {401}
    moves = {move for move in zip(before, assignment(router), strict=True) if len(set(move)) > 1}
    assert moves == {("new_b", "base"), ("new_b", "new_a")}


@pytest.mark.parametrize("outage", ["down", "stall"])
def test_an_outage_of_s3_delays_votes_and_no_reply_and_they_survive_a_sigkill(arena, outage):
    router = arena.start()
    assert vote(router).ok
    arena.proxy.down = outage == "down"
    arena.proxy.fail("stall", times=10**6)
    assert all(vote(router).ok and router.ask(**KEYED).ok for _ in range(10))
    router.process.kill()
    assert read_standings(arena.store).votes == 1
    arena.proxy.heal()
    arena.start()
    wait_until(lambda: [entry.key[-8:] for entry in arena.store.entries("votes/")] == [".parquet"])
    assert read_standings(arena.store).votes == 11


def test_a_vote_that_a_pod_cannot_keep_gets_503(arena):
    router, arena.proxy.down = arena.start(is_spool_durable=False), True
    feedback = {"id": post(router, "battles", CHAT).json()["id"], "winner": 1}
    for _ in range(2):
        refused = post(router, "feedback", feedback)
        assert refused.status_code == 503 and "S3 does not answer" in refused.text
    arena.proxy.heal()
    wait_until(lambda: post(router, "feedback", feedback).ok)
    assert read_standings(arena.store).votes == 1


def test_a_vote_that_the_disk_cannot_keep_gets_503(arena, tmp_path):
    router = arena.start()
    (tmp_path / "first" / "spool").write_text("in the way")
    assert "cannot write to its disk" in (refused := vote(router)).text and refused.status_code == 503


def test_a_new_replica_pairs_by_what_the_others_have_learnt(arena):
    router = arena.start()
    for _ in range(90):
        reply = post(router, "battles", CHAT)
        winner = texts(reply).index("new_b") if "new_b" in texts(reply) else "tie"
        post(router, "feedback", {"id": reply.json()["id"], "winner": winner})
    router.process.terminate()
    router.process.wait()
    evidence = json.loads(arena.store.get("pairing.json"))["models"]
    assert evidence["new_a@0123abcd"][1] < 0 < evidence["new_b@0123abcd"][1]
    arena.new_b.revision, requests_before = "4567abcd", len(arena.proxy.requests)
    router = arena.start("second")
    wait_until(lambda: any("pairing.json" in each.path for each in arena.proxy.requests[requests_before:]))
    # Beside two known losers the new revision is in 192 ± 3 of the battles. Among three unknowns it would be 128 ± 7.
    assert sum("new_b" in texts(post(router, "battles", CHAT)) for _ in range(200)) > 160
