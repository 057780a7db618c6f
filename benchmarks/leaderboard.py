"""Times `slipway leaderboard` on generated votes in a real MinIO: `python -m benchmarks.leaderboard`."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import duckdb

from arena.compaction import convert
from arena.events import segment_key
from benchmarks.common import GIB, hardware, print_rows, run
from storage.store import Store
from tests.support.checkpoints import tiny_checkpoint
from tests.support.slipway import Slipway

ENTRANTS = 1000
# Two replicas share a million votes a day, and each closes a segment every hour.
VOTES_PER_SEGMENT = 1_000_000 // 48
_CHUNK_LINES = 480


def generate(first: int, count: int, opened: float, file: Path) -> None:
    """Writes votes on uniform pairs, which is the most work. A few users cast many, and one vote in 1,000 repeats."""
    duckdb.execute(f"""
        COPY (
            SELECT 1 AS format, (hash(if(n % 1000 = 1, n - 1, n)) >> 1)::BIGINT AS id,
                round({opened} + 3600 * (n - {first}) / {count}, 3) AS time,
                (hash(floor(1e6 * pow(hash(n, 1) / 2^64, 3))) >> 1)::BIGINT AS "user",
                'developer-model_v' || a || '@0123abcd' AS model_a, 'developer-model_v' || b || '@0123abcd' AS model_b,
                CASE WHEN draw < 0.1 THEN 'tie' WHEN draw < 0.1 + 0.9 / (1 + exp((b - a) / 500 - 0.3)) THEN 'model_a'
                    ELSE 'model_b' END AS winner,
                20 + hash(n, 5) % 300 AS characters_a, 20 + hash(n, 6) % 300 AS characters_b,
                500 + hash(n, 7) % 2000 AS milliseconds_a, 500 + hash(n, 8) % 2000 AS milliseconds_b
            FROM (
                SELECT n, (hash(n || 'a') % {ENTRANTS})::INTEGER AS a, hash(n || 'draw') / 2^64 AS draw,
                    (a + 1 + (hash(n || 'b') % {ENTRANTS - 1})::INTEGER) % {ENTRANTS} AS b
                FROM range({first}, {first + count}) AS numbers(n)
            )
        ) TO '{file}' (FORMAT json)
    """)


def add_segments(store: Store, numbers: range, folder: Path) -> None:
    """The first two segments are open, and so in chunks."""
    lines, parquet = folder / "segment.jsonl", folder / "segment.parquet"
    for number in numbers:
        opened = int(time.time()) - 3600 * (1 + number // 2)
        generate(number * VOTES_PER_SEGMENT, VOTES_PER_SEGMENT, opened, lines)
        key = segment_key("votes", f"{opened}-{90 * 86_400}-{number:08x}")
        if number < 2:
            rows = lines.read_bytes().splitlines(keepends=True)
            for start in range(0, len(rows), _CHUNK_LINES):
                store.put(f"{key}/{start:010}.jsonl", b"".join(rows[start : start + _CHUNK_LINES]))
        else:
            convert("votes", lines, parquet)
            store.put(f"{key}.parquet", parquet.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 5, 10])
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as name, Slipway(name) as slipway:
        slipway.stand_in_predictor()
        file = slipway.submission(tiny_checkpoint(slipway.folder / "tiny"))
        slipway.run("up", file, slipway.channel(arena={}, m_v1=100))
        (folder,) = slipway.home.stacks.glob("prod.*")
        store, segments = slipway.bucket(f"slipway-models/_events/{folder.name}"), 0
        for millions in options.millions:
            add_segments(store, range(segments, segments := 48 * millions), slipway.folder)
            best = min(run([slipway.command, "leaderboard", "prod", "--json"], **slipway.environment) for _ in range(3))
            board, stored = json.loads(best.output), sum(entry.size for entry in store.entries())
            work = f"{board['votes']:,} votes among {ENTRANTS:,}, {stored / 1e6:.0f} MB"
            result = f"{best.seconds:.1f} s, {best.peak_bytes / 2**20:.0f} MiB"
            print_rows([(work, result, "10 s and 1 GiB", best.seconds <= 10 and best.peak_bytes <= GIB)])


if __name__ == "__main__":
    main()
