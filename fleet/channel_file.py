"""Finds a channel's file, and rewrites the shares in it."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from components.progress import Message
from fleet.automation.workspace import Listener
from fleet.changes.selection import SUFFIXES, display_path
from stack_state.records import ChannelRecord
from submission.channel import ChannelSpec, Shares
from submission.disk import write_atomically
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.names import find_spelling
from submission.parsing.documents import read_text
from submission.reading import parse_file, read_channel


def find_channel_file(record: ChannelRecord) -> Path | None:
    """Looks for the channel's file in the current repository, at its last path, and near the working directory."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if os.path.lexists(folder / ".git")), None)
    known = [root / record.origin if root and record.origin else None, Path(record.file) if record.file else None]
    near = (path for pattern in ("*", "submissions/**/*") for path in sorted(here.glob(pattern)))
    for path in (*filter(None, known), *(path for path in near if path.suffix in SUFFIXES and path.is_file())):
        with suppress(RefusedError):
            if read_channel(path).channel == record.spec.channel:
                return path
    return None


def save_shares(channel: str, shares: Shares, file: Path | None, listener: Listener) -> None:
    if file is None:
        text = f"The file of {channel} is not here. Put these shares into it, and commit it."
        listener(Message(kind="warning", text=text))
        return
    written = read_channel(file)
    traffic = {find_spelling(name, written.traffic): share for name, share in shares.items()}  # it keeps its spellings
    rewrite_shares(file, ChannelSpec.model_validate(written.model_dump(exclude_unset=True) | {"traffic": traffic}))
    listener(Message(kind="note", text=f"{display_path(file)} has the new shares. Commit it."))


def rewrite_shares(path: Path, wanted: ChannelSpec) -> None:
    """Writes `wanted` to the file. Comments and layout are kept, unless the YAML is too unusual to edit in place."""
    text = read_text(path)
    document = wanted.model_dump(mode="json", exclude_unset=True)
    written = json.dumps(document, indent=2) + "\n" if path.suffix == ".json" else yaml.dump(document, sort_keys=False)
    with suppress(RefusedError, yaml.YAMLError, StopIteration):
        if parse_file(edited := _replace_traffic(text, wanted.traffic), path) == wanted:
            written = edited
    try:
        write_atomically(path, written.replace("\n", "\r\n" if b"\r\n" in path.read_bytes() else "\n").encode())
    except DiskFullError:
        raise DiskFullError(
            f"The disk that holds {path} is full, so the file is unchanged. Make room, and put the new shares into it."
        ) from None
    except OSError as error:
        raise SlipwayError(f"Cannot write {path}: {error.strerror}. Put the new shares into it yourself.") from None


def _replace_traffic(text: str, traffic: Shares) -> str:
    root: Any = yaml.compose(text, yaml.SafeLoader)
    node = next(value for key, value in root.value if key.value == "traffic")
    if node.flow_style:
        names = {name: json.dumps(name) if root.flow_style else name for name in traffic}
        shares = ", ".join(f"{names[name]}: {share}" for name, share in traffic.items())
        return f"{text[: node.start_mark.index]}{{{shares}}}{text[node.end_mark.index :]}"
    lines, left = f"{text.rstrip()}\n".splitlines(keepends=True), dict(traffic)
    for key, value in node.value:
        line, start, end = value.start_mark.line, value.start_mark.column, value.end_mark.column
        name = key.value.lower()
        share = re.sub(r"[\d.]+", str(left.pop(name)), lines[line][start:end]) if name in left else None
        lines[line] = "" if share is None else lines[line][:start] + share + lines[line][end:]
    lines[line] += "".join(f"{' ' * key.start_mark.column}{name}: {share}\n" for name, share in left.items())
    return "".join(lines)
