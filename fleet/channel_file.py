"""Rewrites the shares in a channel's file."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from submission.channel import ChannelSpec, Shares
from submission.disk import write_atomically
from submission.errors import DiskFullError, RefusedError, SlipwayError
from submission.parsing.documents import read_text
from submission.reading import parse_file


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
        share = re.sub(r"\d+", str(left.pop(name)), lines[line][start:end]) if name in left else None
        lines[line] = "" if share is None else lines[line][:start] + share + lines[line][end:]
    lines[line] += "".join(f"{' ' * key.start_mark.column}{name}: {share}\n" for name, share in left.items())
    return "".join(lines)
