"""Writes the decided battles in TRL's conversational preference format."""

from collections.abc import Callable

from pydantic_core import to_json

from arena.sql import Connection

_ROWS_AT_A_TIME = 256


def write_pairs(connection: Connection, write: Callable[[bytes], object]) -> int:
    """Writes a JSON line for each battle in the views `votes` and `texts` that has a winner. Returns their number."""
    connection.execute("""
        SELECT prompt, if(winner = 'model_a', text_a, text_b), if(winner = 'model_a', text_b, text_a)
        FROM texts JOIN votes USING (id) WHERE winner != 'tie' AND text_a != text_b
    """)
    count = 0
    while rows := connection.fetchmany(_ROWS_AT_A_TIME):
        for prompt, *texts in rows:
            chosen, rejected = ([{"role": "assistant", "content": text}] for text in texts)
            write(to_json({"prompt": prompt, "chosen": chosen, "rejected": rejected}) + b"\n")
        count += len(rows)
    return count
