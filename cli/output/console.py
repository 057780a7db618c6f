"""Writes results to standard output, and progress and errors to standard error.

Text may come from a model or a submitter, so its control characters are escaped and cannot drive the terminal.
"""

import json
import sys
from typing import TYPE_CHECKING, Any

from submission.disk import is_out_of_space
from submission.escaping import escaped

if TYPE_CHECKING:
    from components.progress import Message


def escape_controls(text: str) -> str:
    return escaped(text, prose=True)


def echo(text: str = "") -> None:
    print(escape_controls(text), flush=True)


def echo_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def echo_result(document: Any, text: str, as_json: bool) -> None:
    """Prints `document` with --json, and `text` without it."""
    if as_json:
        echo_json(document)
    else:
        echo(text)


def log(text: str) -> None:
    try:
        sys.stderr.write(escape_controls(text) + "\n")
        sys.stderr.flush()
    except OSError as error:
        if not is_out_of_space(error):  # a log on a full disk must not end an update before its clean-up
            raise


def log_message(message: "Message") -> None:
    log(f"{message.kind}: {message.text}")
