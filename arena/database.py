"""Opens stored events in DuckDB."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from arena.events import COLUMNS, FORMAT, Stream, has_expired
from arena.sql import Connection, connect, json_query, quote
from storage.store import Store
from submission.disk import raising_disk_full_error
from submission.errors import SlipwayError

_DOWNLOAD_THREADS = 8


@contextmanager
def open_events(store: Store, streams: Iterable[Stream], retention_seconds: int) -> Iterator[Connection]:
    """Gives a view for each stream, with the first event for each id that is not older than `retention_seconds`."""
    with tempfile.TemporaryDirectory(prefix="slipway-events-") as name, connect(folder := Path(name)) as connection:
        try:
            for stream in streams:
                with raising_disk_full_error(folder):
                    files = _download(store, stream, folder, retention_seconds)
                _create_view(connection, stream, files, time.time() - retention_seconds)
            yield connection
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0].replace(f"{folder}/", "")
            raise SlipwayError(f"The events in {store.uri} cannot be read: {cause}") from None


def tabulate_frequent(connection: Connection, table: str, query: str, more_than: int) -> None:
    """Makes a table of each `id` that the query gives more than so many times, with its `count`.

    Most occur once, and sorting ten million takes a fifth of the time and memory that grouping them does.
    """
    ids = connection.execute(query).fetchnumpy()["id"]
    ids.sort()
    frequent = np.unique(ids[more_than:][ids[more_than:] == ids[:-more_than]])
    counts = np.searchsorted(ids, frequent, "right") - np.searchsorted(ids, frequent)
    connection.register("frequent", {"id": frequent, "count": counts})
    connection.execute(f"CREATE TABLE {table} AS FROM frequent")
    connection.unregister("frequent")


def _download(store: Store, stream: Stream, folder: Path, retention_seconds: int) -> list[Path]:
    """Fetches the stream's objects. If a router replaces chunks meanwhile, it lists them again."""
    fetched: dict[str, Path] = {}

    def fetch(key: str) -> bool:
        if key not in fetched and (data := store.get(key)) is not None:
            fetched[key] = folder / key.replace("/", "_")
            fetched[key].write_bytes(data)
        return key in fetched

    with ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
        while True:
            listed = {entry.key for entry in store.entries(f"{stream}/") if entry.key.endswith((".parquet", ".jsonl"))}
            keys = [key for key in listed if f"{key.rpartition('/')[0]}.parquet" not in listed]
            keys = sorted(key for key in keys if not has_expired(key, retention_seconds))
            if all(list(pool.map(fetch, keys))):
                return [fetched[key] for key in keys]


def _create_view(connection: Connection, stream: Stream, files: list[Path], oldest: float) -> None:
    columns = ", ".join(f'"{name}"' for name in COLUMNS[stream])
    declared = ", ".join(f'"{name}" {kind}' for name, kind in COLUMNS[stream].items())
    connection.execute(f"CREATE TABLE recent_{stream} ({declared})")
    if lines := [file for file in files if file.suffix == ".jsonl"]:
        connection.execute(f"INSERT INTO recent_{stream} {json_query(stream, lines)}")
    stored = f"FROM recent_{stream}"
    if closed := ", ".join(quote(file) for file in files if file.suffix == ".parquet"):
        stored += f" UNION ALL SELECT {columns} FROM read_parquet([{closed}], hive_partitioning = false)"
    if connection.execute(f"SELECT 1 FROM ({stored}) WHERE format > {FORMAT} LIMIT 1").fetchall():
        raise SlipwayError(f"A later Slipway has written some of these {stream}. Upgrade this one to read them.")
    # Repeated ids are rare, so they are set apart once, and no query has to group all the events by id again.
    connection.execute(f"CREATE VIEW all_{stream} AS FROM ({stored}) WHERE time >= {oldest}")
    tabulate_frequent(connection, f"repeated_{stream}", f"SELECT id FROM all_{stream}", more_than=1)
    connection.execute(f"""
        CREATE TABLE first_{stream} AS
            SELECT DISTINCT ON (id) * FROM all_{stream} SEMI JOIN repeated_{stream} USING (id) ORDER BY id, time;
        CREATE VIEW {stream} AS FROM all_{stream} ANTI JOIN repeated_{stream} USING (id) UNION ALL FROM first_{stream}
    """)
