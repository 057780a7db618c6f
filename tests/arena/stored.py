"""Stores events as a router would, and reads them as the leaderboard does."""

import json
import time

from arena.database import open_events
from arena.events import new_segment, segment_key
from arena.standings import compute_standings
from storage.folder_store import FolderStore

DAY = 86_400
SIZES = {"characters_a": 10, "characters_b": 10, "milliseconds_a": 100, "milliseconds_b": 300}


def store_events(store, stream, events, segment=None):
    start = time.time() - 100
    lines = ({"format": 1, "time": start + index / 1e4, **SIZES, **event} for index, event in enumerate(events))
    key = f"{segment_key(stream, segment or new_segment(DAY))}/0000000000.jsonl"
    store.put(key, "".join(json.dumps(line) + "\n" for line in lines).encode())
    return key


def read_standings(store, incumbent=None, live=(), retention=DAY):
    with open_events(store, ("votes", "ratings"), retention) as connection:
        return compute_standings(connection, incumbent, live)


def standings_of(folder, votes, incumbent=None, live=()):
    store_events(store := FolderStore(folder), "votes", votes)
    return read_standings(store, incumbent, live)
