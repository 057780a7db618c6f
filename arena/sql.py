"""Starts DuckDB, and reads events as JSON lines. It needs no numpy, which the router's image lacks."""

from collections.abc import Iterable
from pathlib import Path

import duckdb

from arena.events import COLUMNS, Stream

Connection = duckdb.DuckDBPyConnection

# Beyond this, DuckDB works on disk.
_MEMORY_MIB = 512
_MAX_THREADS = 4


def connect(scratch: Path, memory_mib: int = _MEMORY_MIB, threads: int = _MAX_THREADS) -> Connection:
    settings = {"memory_limit": f"{memory_mib}MiB", "temp_directory": str(scratch / "spilled")}
    flags = dict.fromkeys(("preserve_insertion_order", "autoinstall_known_extensions"), False)
    connection = duckdb.connect(config={**settings, **flags})
    [(cores,)] = connection.execute("SELECT current_setting('threads')").fetchall()
    return connection.execute(f"SET threads = {min(threads, cores)}; SET enable_progress_bar = false")


def quote(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def json_query(stream: Stream, files: Iterable[Path]) -> str:
    """Returns a query for the events in JSON lines. A line that a crash has cut off was never acknowledged."""
    columns = ", ".join(f"{quote(name)}: {quote(kind)}" for name, kind in COLUMNS[stream].items())
    options = f"columns = {{{columns}}}, ignore_errors = true, hive_partitioning = false"
    return f"FROM read_ndjson([{', '.join(map(quote, files))}], {options}) WHERE format IS NOT NULL"
