"""Checks that the manual's links resolve, and that the commands in its code blocks exist."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest
import typer.main

from cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

CODE_BLOCK = re.compile(r"^```.*?\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]*`")
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
# The arguments end at a comment, a pipe, a redirection, the next command or the end of a `$(…)`.
SLIPWAY_ARGUMENTS = re.compile(r"(?:^|[\s(])slipway +([^\n#|>;&)]+)")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives the page's headings."""
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in HEADING.findall(prose(page))}


def broken_links(page: Path) -> Iterator[str]:
    for link in RELATIVE_LINK.findall(CODE_SPAN.sub("", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def unknown_commands_and_flags(page: Path) -> Iterator[str]:
    cli = typer.main.get_command(app)
    code = "".join(CODE_BLOCK.findall(page.read_text(encoding="utf-8"))).replace("\\\n", " ")
    for arguments in SLIPWAY_ARGUMENTS.findall(code):
        command = cli
        for word in shlex.split(arguments):
            if word.startswith("-"):
                flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
                if word.partition("=")[0] not in {*flags, "--", "--help"}:
                    yield word
            elif subcommands := getattr(command, "commands", None):
                if word not in subcommands:
                    yield word
                    break
                command = subcommands[word]


@every_page
def test_relative_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@every_page
def test_commands_and_flags_in_code_blocks_exist(page):
    assert list(unknown_commands_and_flags(page)) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in RELATIVE_LINK.findall(prose(ROOT / "README.md"))}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_mistakes_in_a_page_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `url`\n[good](#the-url) [web](https://example.com) [bad](#url) [missing](other.md)\n"
        "```sh\nslipway up a.yaml \\\n  --fast | xargs -0 slipway platform key --rotate\n"
        'echo "$(slipway platform start)"\n```\n'
    )
    assert list(broken_links(page)) == ["#url", "other.md"]
    assert list(unknown_commands_and_flags(page)) == ["--fast", "start"]
