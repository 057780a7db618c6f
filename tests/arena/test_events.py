"""Ids, the spool, and reading what is stored."""

import asyncio
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from arena import event_log, segments
from arena.database import open_events
from arena.event_log import EventLog
from arena.events import delete_expired
from arena.preference_pairs import write_pairs
from arena.tickets import Side, Ticket, Tickets
from storage.folder_store import FolderStore
from submission.errors import SlipwayError
from tests.arena.stored import DAY, SIZES, read_standings, store_events

TICKETS = Tickets("key")
VOTE = {"model_a": "a@r", "model_b": "b@r", "winner": "model_a", **SIZES}


def battle(first="a@r", second="b@r"):
    return Ticket(TICKETS.hash_user("zoë"), (Side(first, 1, 2), Side(second, 3, 4)))


def test_an_id_holds_its_battle_and_shows_nothing_of_it():
    short, long = battle(), battle("x" * 63 + "@0123abcd")
    ids = [TICKETS.seal("battle", each) for each in (short, long)]
    assert list(map(TICKETS.open, ids)) == [short, long] and len(ids[0]) == len(ids[1])
    assert Tickets("another channel's").open(ids[0]) is None
    assert Tickets("another channel's").hash_user("zoë") != short.user


@given(st.data())
def test_an_id_that_is_changed_in_any_way_is_refused(data):
    sealed = TICKETS.seal("chatcmpl", Ticket(0, "a_v1@0123abcd", id=1, issued=2))
    start = data.draw(st.integers(0, len(sealed)))
    changed = sealed[:start] + data.draw(st.text(max_size=2)) + sealed[start + data.draw(st.integers(0, 2)) :]
    assert (TICKETS.open(changed) is None) == (changed != sealed)


def test_a_repeated_vote_counts_once_and_the_first_holds(tmp_path):
    store = FolderStore(tmp_path)
    store_events(store, "votes", [VOTE | {"id": 1}, VOTE | {"id": 1}, VOTE | {"id": 2, "time": time.time() - 2 * DAY}])
    store_events(store, "votes", [VOTE | {"id": 1, "winner": "model_b", "time": time.time()}])
    store_events(store, "ratings", [{"id": 5, "model": "c@r", "rating": each} for each in ("down", "up")])
    found = read_standings(store)
    assert (found.votes, [each.submission_id for each in found.entries]) == (1, ["a", "b", "c"])
    assert (found.entries[2].thumbs_down, found.entries[2].thumbs_up) == (1, 0)


def test_chunks_and_parquet_hold_the_same_events_and_a_torn_line_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_CHUNK_BYTES", 1000)
    store = FolderStore(tmp_path / "store")

    async def write():
        log = EventLog("votes", tmp_path / "spool", lambda: store)
        for number in range(50):
            log.append(VOTE | {"id": number, "user": None}, DAY)
            if number % 3 == 0:
                await log.upload()
        await log.upload()
        return log.append(VOTE | {"id": 50}, DAY)

    segment = asyncio.run(write())
    assert read_standings(store).votes == 50 and 5 < len(list(store.entries())) < 15
    with segment.path.open("ab") as file:
        file.write(b'{"format":1,"id":51,"mod')
    segment.compact(store)
    assert [entry.key.rpartition(".")[2] for entry in store.entries()] == ["parquet"]
    assert read_standings(store).votes == 51 and not list((tmp_path / "spool").glob("*/*"))


def test_a_full_spool_refuses_an_event(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_SPOOL_BYTES", 200)
    (log := EventLog("votes", tmp_path, lambda: None)).append(VOTE | {"id": 1}, DAY)
    with pytest.raises(SlipwayError, match="too many events are waiting"):
        log.append(VOTE | {"id": 2}, DAY)


def test_events_expire_by_the_shorter_of_their_own_retention_and_todays(tmp_path):
    store, opened = FolderStore(tmp_path), int(time.time()) - 2 * DAY
    short, long = (store_events(store, "texts", [], f"{opened}-{days * DAY}-0123abcd") for days in (1, 5))
    delete_expired(store, 90 * DAY)
    assert (store.get(short), store.get(long)) == (None, b"")
    delete_expired(store, DAY)
    assert not list(store.entries())


@pytest.mark.parametrize(
    ("key", "data", "message"),
    [
        ("0.jsonl", json.dumps(VOTE | {"format": 2}), "A later Slipway"),
        ("0.parquet", "damaged", "cannot be read.*0.parq"),
    ],
)
def test_events_that_cannot_be_read_are_named(tmp_path, key, data, message):
    (store := FolderStore(tmp_path)).put(f"votes/{key}", data.encode())
    with pytest.raises(SlipwayError, match=message):
        read_standings(store)


def test_the_pairs_are_the_decided_battles_with_their_text_unchanged(tmp_path):
    store, lines, odd = FolderStore(tmp_path), [], '2026-01-01 "\\ \0\n🙂'
    store_events(store, "votes", [VOTE | {"id": 1, "winner": "model_b"}, VOTE | {"id": 2, "winner": "tie"}])
    prompt = [{"role": "user", "content": odd}]
    store_events(store, "texts", [{"id": n, "prompt": prompt, "text_a": "1", "text_b": odd} for n in (1, 2, 3)])
    with open_events(store, ("votes", "texts"), DAY) as connection:
        assert write_pairs(connection, lines.append) == 1
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in (odd, "1"))
    assert json.loads(lines[0]) == {"prompt": prompt, "chosen": chosen, "rejected": rejected}
