"""The stored events: their columns, their objects' keys and their expiry. All of it is a stored format.

Each router replica appends a stream's events to *segments* of its own. An open segment is stored as chunks of JSON
lines, `<stream>/<day>/<segment>/<offset>.jsonl`. Once it is closed, `<stream>/<day>/<segment>.parquet` replaces them.
"""

import re
import secrets
import time
from typing import Literal

from storage.store import Store

FORMAT = 1
# Each channel's events lie under this prefix of the models bucket. No submission id can spell it.
EVENTS_PREFIX = "_events/"
# A segment takes events for this long at most.
SEGMENT_SECONDS = 3600
# This many of one user's votes on one model count in full. More of them share that weight.
MAX_VOTES_PER_USER = 5

Stream = Literal["votes", "ratings", "texts"]

# `id` identifies the battle or the reply. `user` is a keyed hash, or null. A model is named `<submission>@<revision>`.
_COMMON = {"format": "INTEGER", "id": "BIGINT", "time": "DOUBLE"}
COLUMNS: dict[Stream, dict[str, str]] = {
    "votes": _COMMON
    | {"user": "BIGINT", "model_a": "VARCHAR", "model_b": "VARCHAR", "winner": "VARCHAR"}
    | {"characters_a": "INTEGER", "characters_b": "INTEGER", "milliseconds_a": "INTEGER", "milliseconds_b": "INTEGER"},
    "ratings": _COMMON | {"user": "BIGINT", "model": "VARCHAR", "rating": "VARCHAR"},
    "texts": _COMMON | {"prompt": "STRUCT(role VARCHAR, content VARCHAR)[]", "text_a": "VARCHAR", "text_b": "VARCHAR"},
}

# A segment's name has the time at which it was opened, and for how many seconds its events are to be kept.
_SEGMENT = re.compile(r"(?P<opened>\d+)-(?P<retention>\d+)-[0-9a-f]{8}")


def events_prefix(channel: str, owner_id: str) -> str:
    return f"{EVENTS_PREFIX}{channel}.{owner_id}/"


def model_key(submission_id: str, revision: str) -> str:
    return f"{submission_id}@{revision}"


def split_model_key(key: str) -> tuple[str, str]:
    submission_id, _, revision = key.partition("@")
    return submission_id, revision


def new_segment(retention_seconds: int) -> str:
    return f"{int(time.time())}-{retention_seconds}-{secrets.token_hex(4)}"


def segment_key(stream: Stream, segment: str) -> str:
    day = time.strftime("%F", time.gmtime(int(segment.partition("-")[0])))
    return f"{stream}/{day}/{segment}"


def segment_seconds(retention_seconds: int) -> int:
    return min(SEGMENT_SECONDS, retention_seconds)


def has_expired(key: str, retention_seconds: int) -> bool:
    """Returns whether all of an object's events are older than this, or than the retention they were written under."""
    if not (match := _SEGMENT.search(key)):
        return False
    own = int(match["retention"])
    return int(match["opened"]) + segment_seconds(own) + min(own, retention_seconds) < time.time()


def delete_expired(store: Store, retention_seconds: int) -> None:
    if expired := [entry.key for entry in store.entries() if has_expired(entry.key, retention_seconds)]:
        store.delete(expired)
        store.purge()
