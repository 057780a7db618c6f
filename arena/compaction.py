"""`python -m arena.compaction STREAM JSONL PARQUET` converts a closed segment."""

import os
import sys
from pathlib import Path
from typing import cast

from arena import sql
from arena.events import Stream


def convert(stream: Stream, lines: Path, parquet: Path) -> None:
    with sql.connect(lines.parent, memory_mib=384, threads=1) as connection:
        query = sql.json_query(stream, [lines])
        connection.execute(f"COPY ({query}) TO {sql.quote(parquet)} (FORMAT parquet, ROW_GROUP_SIZE_BYTES '32MB')")


if __name__ == "__main__":
    os.nice(10)
    convert(cast(Stream, sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
