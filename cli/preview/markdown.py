"""Previews as a pull-request comment."""

from collections import Counter

from cli.markdown import MOST_BYTES, code, fence
from fleet.preview.result import Preview

_MOST_LINES = 20
# The most urgent first, each with its words in the summary.
_OUTCOMES = {
    "refused": "refused",
    "failed": "failed",
    "teardown": "to tear down",
    "new": "new",
    "update": "to update",
    "not compared": "not compared",
    "no changes": "unchanged",
}


def comment(previews: list[Preview]) -> str:
    ordered = sorted(previews, key=lambda preview: list(_OUTCOMES).index(preview.outcome))
    counts = Counter(preview.outcome for preview in ordered)
    summary = ", ".join(f"{count} {_OUTCOMES[outcome]}" for outcome, count in counts.items())
    head = ["## Slipway preview", f"**{summary}**" if previews else "No submission is affected."]
    # What holds for all of them, such as a lack of credentials, is said once.
    common = [
        text for text in (previews[0].unchecked if previews else []) if all(text in p.unchecked for p in previews)
    ]
    head += _list("Not checked", common)
    return "\n\n".join([*head, *_within(MOST_BYTES - _size(head), ordered, common)]) + "\n"


def _within(room: int, previews: list[Preview], said: list[str]) -> list[str]:
    """Headings come first, but leave a third of the room for the details of the most urgent."""
    sections: list[list[str]] = []
    reserved = room // 3
    for preview in previews:
        brief = _brief(preview)
        if room - _size(brief) < reserved:
            break
        sections.append(brief)
        room -= _size(brief)
    shortened = 0
    for section, preview in zip(sections, previews, strict=False):
        details = _details(preview, said)
        if details and _size(details) > room:
            shortened += 1
        else:
            section += details
            room -= _size(details)
    blocks = [block for section in sections for block in section]
    if (left_out := len(previews) - len(sections)) or shortened:
        blocks.append(
            f"---\n\nTo fit one comment, {shortened} are shown without details and {left_out} not at all. "
            "`slipway preview` prints everything."
        )
    return blocks


def _brief(preview: Preview) -> list[str]:
    file = code(preview.file) + (" no longer holds it." if preview.removed else "")
    title = code(preview.submission_id) if preview.submission_id else file
    follows = [f"**What follows:** {preview.consequence}"] if preview.consequence else []
    if preview.replaced_by:
        follows.append(f"Its successor is {' or '.join(map(code, preview.replaced_by[:3]))}.")
    follows += [_shares(*preview.shares)] if preview.shares else []
    return [f"### {title}: {preview.outcome}", *([file] if preview.submission_id else []), *follows]


def _shares(before: dict[str, int], after: dict[str, int]) -> str:
    def row(name: str) -> str:
        cells = (f"{shares[name]}%" if name in shares else "–" for shares in (before, after))
        return f"| {code(name)} | {' | '.join(cells)} |"

    return "\n".join(["| member | before | after |", "|---|--:|--:|", *map(row, before | after)])


def _details(preview: Preview, said: list[str]) -> list[str]:
    blocks = _list("Errors", str(preview.error).splitlines() if preview.error else [])
    if preview.changes:
        blocks += [] if preview.compared else ["Against the file's earlier version:"]
        blocks.append(fence([line for change in preview.changes for line in change.lines()], "diff"))
    blocks += _list("Warnings", preview.warnings)
    blocks += _list("Upstream has moved (`slipway up --update-source` follows it)", [m.text for m in preview.moved])
    blocks += _list("Preflight", preview.findings)
    blocks += _list("Pulumi's steps", [" ".join(step) for step in preview.steps])
    return blocks + _list("Not checked", [text for text in preview.unchecked if text not in said])


def _list(title: str, texts: list[str]) -> list[str]:
    items = [f"- {code(text.strip().removeprefix('- '))}" for text in texts if text.strip()]
    if len(items) > _MOST_LINES:
        items[_MOST_LINES:] = [f"- and {len(items) - _MOST_LINES} more"]
    return ["\n".join([f"{title}:", *items])] if items else []


def _size(blocks: list[str]) -> int:
    return sum(len(block.encode()) + 2 for block in blocks)
