from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from cli.output.preview_comment import preview_comment
from fleet.preview.result import Effect, FieldChange, OutdatedPin, Preview, differences
from submission.errors import RefusedError

PIECES = [
    "`",
    "```",
    "~~~",
    "\n",
    "\r",
    "\n\n",
    "\\",
    "|",
    " ",
    "- ",
    "# ",
    "<img src=x>",
    "[a](b)",
    "@all",
    "\u202e",
    "\0",
]
submitted = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=10).map("".join)


def previews_containing(text):
    lists = {name: [text] for name in ("findings", "warnings", "unchecked")}
    changes, moved = [FieldChange(text, text, [text])], [OutdatedPin(text, text, "a" * 40, "b" * 40)]
    return [
        Preview(text, "m_v1", compared=True, changes=changes, moved=moved, steps=[("create", "Job", text)], **lists),
        Preview(text, error=RefusedError(text)),
        Preview(text, "m_v2", removed=True),
    ]


def outside_code(markdown):
    """The document's tokens and its prose, without the content of code spans and fences."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    tokens = [token for block in blocks for token in block.children or [block]]
    return {token.type for token in tokens}, {token.content for token in tokens if token.type == "text"}


@given(submitted, submitted)
@example("`" * 100, "`" * 700)
def test_submitted_text_stays_text(before, after):
    written = preview_comment(previews_containing(f"{before}x{after}"))
    kinds, prose = outside_code(written)
    harmless_kinds, harmless_prose = outside_code(preview_comment(previews_containing("x")))
    assert kinds == harmless_kinds
    assert prose <= harmless_prose
    assert written.replace("\n", "").isprintable()


def test_a_comment():
    changes = differences({"a": {"temperature": 1.0, "stop": ["\n"]}}, {"a": {"temperature": 0.7, "stop": ["\n"]}})
    previews = [
        Preview("s/same.yaml", "same_v1", compared=True),
        Preview("s/m.yaml", "m_v1", compared=True, changes=changes, effects=[Effect("check", "a new stress check")]),
    ]
    assert preview_comment(previews).split("\n\n") == [
        "## Slipway preview",
        "**1 to update, 1 unchanged**",
        "### `m_v1`: update",
        "`s/m.yaml`",
        "**What follows:** Only a new stress check.",
        "```diff\n- a.temperature: 1.0\n+ a.temperature: 0.7\n```",
        "### `same_v1`: no changes",
        "`s/same.yaml`",
        "**What follows:** Nothing.\n",
    ]
    assert "No submission is affected." in preview_comment([])


def test_a_long_value_is_shown_around_its_change():
    before, after = FieldChange("template", "a" * 2000 + "OLD" + "z" * 2000, "a" * 2000 + "NEW" + "z" * 2000).lines()
    assert ("OLD" in before, "NEW" in after, len(after) < 300) == (True, True, True)


def test_a_whole_fleet_fits_one_comment_with_the_urgent_first():
    update = {"compared": True, "effects": [Effect("endpoint", "a new endpoint")], "findings": ["é" * 500] * 5}
    for count, ending in ((100, "0 not at all"), (2000, "not at all")):
        previews = [Preview(f"{index}.yaml", f"m{index}_v1", **update) for index in range(count)]
        written = preview_comment([*previews, Preview("bad.yaml", error=RefusedError("It is wrong."))])
        assert len(written.encode()) < 65_536
        assert f"1 refused, {count} to update" in written
        assert written.index("It is wrong.") < written.index("m0_v1")
        assert ending in written
