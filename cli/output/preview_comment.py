"""Formats the results of `slipway preview` as a pull-request comment."""

from collections import Counter

from cli.output.markdown import MAX_COMMENT_BYTES, code_block, code_span
from fleet.preview.result import Preview

_MAX_LIST_ITEMS = 20
# Each outcome's label in the header, from the most urgent to the least.
_OUTCOME_LABELS = {
    "refused": "refused",
    "failed": "failed",
    "teardown": "to tear down",
    "new": "new",
    "update": "to update",
    "not compared": "not compared",
    "no changes": "unchanged",
}


def preview_comment(previews: list[Preview]) -> str:
    ordered = sorted(previews, key=lambda preview: list(_OUTCOME_LABELS).index(preview.outcome))
    counts = Counter(preview.outcome for preview in ordered)
    summary = ", ".join(f"{count} {_OUTCOME_LABELS[outcome]}" for outcome, count in counts.items())
    header = ["## Slipway preview", f"**{summary}**" if previews else "No submission is affected."]
    # A check that every preview skipped, for example for lack of credentials, is listed once.
    unchecked = previews[0].unchecked if previews else []
    common = [text for text in unchecked if all(text in preview.unchecked for preview in previews)]
    header += _bullet_list("Not checked", common)
    return "\n\n".join([*header, *_sections_that_fit(MAX_COMMENT_BYTES - _byte_count(header), ordered, common)]) + "\n"


def _sections_that_fit(bytes_left: int, previews: list[Preview], already_listed: list[str]) -> list[str]:
    """Fills up to two thirds of the space with summaries, and the rest with details, the most urgent first."""
    sections: list[list[str]] = []
    reserved = bytes_left // 3
    for preview in previews:
        summary = _summary(preview)
        if bytes_left - _byte_count(summary) < reserved:
            break
        sections.append(summary)
        bytes_left -= _byte_count(summary)
    shortened = 0
    for section, preview in zip(sections, previews, strict=False):
        details = _details(preview, already_listed)
        if details and _byte_count(details) > bytes_left:
            shortened += 1
        else:
            section += details
            bytes_left -= _byte_count(details)
    blocks = [block for section in sections for block in section]
    if (left_out := len(previews) - len(sections)) or shortened:
        blocks.append(
            f"---\n\nTo fit one comment, {shortened} are shown without details and {left_out} not at all. "
            "`slipway preview` prints everything."
        )
    return blocks


def _summary(preview: Preview) -> list[str]:
    file = code_span(preview.file) + (" no longer holds it." if preview.removed else "")
    title = code_span(preview.submission_id) if preview.submission_id else file
    consequences = [f"**What follows:** {preview.consequence}"] if preview.consequence else []
    if preview.cost:
        consequences.append(f"**Cost:** {code_span(preview.cost)}")
    if preview.replaced_by:
        consequences.append(f"Its successor is {' or '.join(map(code_span, preview.replaced_by[:3]))}.")
    consequences += [_shares_table(*preview.shares)] if preview.shares else []
    return [f"### {title}: {preview.outcome}", *([file] if preview.submission_id else []), *consequences]


def _shares_table(before: dict[str, float], after: dict[str, float]) -> str:
    def row(name: str) -> str:
        cells = (f"{shares[name]:g}%" if name in shares else "–" for shares in (before, after))
        return f"| {code_span(name)} | {' | '.join(cells)} |"

    return "\n".join(["| member | before | after |", "|---|--:|--:|", *map(row, before | after)])


def _details(preview: Preview, already_listed: list[str]) -> list[str]:
    blocks = _bullet_list("Errors", str(preview.error).splitlines() if preview.error else [])
    if preview.changes:
        blocks += [] if preview.compared else ["Against the file's earlier version:"]
        blocks.append(code_block([line for change in preview.changes for line in change.lines()], "diff"))
    blocks += _bullet_list("Warnings", preview.warnings)
    blocks += _bullet_list(
        "Upstream has moved (`slipway up --update-source` follows it)", [m.text for m in preview.moved]
    )
    blocks += _bullet_list("Preflight", preview.findings)
    blocks += _bullet_list("Pulumi's steps", [" ".join(step) for step in preview.steps])
    return blocks + _bullet_list("Not checked", [text for text in preview.unchecked if text not in already_listed])


def _bullet_list(title: str, texts: list[str]) -> list[str]:
    items = [f"- {code_span(text.strip().removeprefix('- '))}" for text in texts if text.strip()]
    if len(items) > _MAX_LIST_ITEMS:
        items[_MAX_LIST_ITEMS:] = [f"- and {len(items) - _MAX_LIST_ITEMS} more"]
    return ["\n".join([f"{title}:", *items])] if items else []


def _byte_count(blocks: list[str]) -> int:
    return sum(len(block.encode()) + 2 for block in blocks)
