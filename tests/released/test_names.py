"""Every import, call and command line that worked with the release still does."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import names

RELEASED = Path(__file__).with_name("format_1_names.tsv")


def breaks(listing):
    """In a process of its own, since a deprecated module warns only those who import it first."""
    result = subprocess.run([sys.executable, "-P", names.__file__, listing], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_every_released_name_is_there_and_takes_the_same_calls():
    found = breaks(RELEASED)
    assert not found, "\n".join(["These would break a user of the release:", *found])


def test_all_breaks_are_reported_and_what_lay_below_a_lost_name_is_not(tmp_path):
    lines = [
        "storage.lost\tmodule",
        "storage.lost:thing\tvalue",
        "storage.journal:Lost\tclass()",
        "storage.journal:Lost.field\tvalue",
        "storage.journal:Event.lost\tvalue",
        "storage.journal:Journal.take\tmethod(renamed)",
        "slipway up --lost\tflag",
        "python -m serving --port\tflag",
    ]
    (tmp_path / "names.tsv").write_text("\n".join(lines))
    expected = {line.partition("\t")[0] for line in lines} - {"storage.lost:thing", "storage.journal:Lost.field"}
    assert {line.partition(": ")[0] for line in breaks(tmp_path / "names.tsv")} == expected


@pytest.mark.parametrize(
    ("old", "new", "is_safe"),
    [
        ("function(a)", "function(a, b=..., *, c=...)", True),
        ("function(a)", "function(a=...)", True),
        ("function(a, /)", "function(b)", True),
        ("function(*, a, b)", "function(b, a)", True),
        ("method(a)", "classmethod(a)", True),
        ("function(a)", "function(b)", False),
        ("function(a)", "function(a, b)", False),
        ("function(a=...)", "function(a)", False),
        ("function(a, b)", "function(b, a)", False),
        ("function(a, b=...)", "function(a, c=..., b=...)", False),
        ("function(a, b=...)", "function(a, *, b=...)", False),
        ("function(a)", "function(a, /)", False),
        ("function(*rest)", "function(a=..., *rest)", False),
        ("function(**rest)", "function()", False),
        ("function()", "async function()", False),
        ("value", "method()", False),
    ],
)
def test_which_changes_of_a_signature_are_safe(old, new, is_safe):
    assert (names.shape_breaks(old, new) == []) == is_safe


@pytest.mark.parametrize(
    ("old", "new", "is_safe"),
    [
        (None, "value", True),
        ("required value", "value many", True),
        ("value {a,b}", "value {a,b,c}", True),
        ("value {a,b}", "value", True),
        (None, "required value", False),
        ("value", "required value", False),
        ("value many", "value", False),
        ("flag", "value", False),
        ("value {a,b}", "value {a}", False),
        ("value", "value {a}", False),
    ],
)
def test_which_changes_of_a_flag_are_safe(old, new, is_safe):
    before, after = ({"slipway up": "command"} | ({"slipway up --x": shape} if shape else {}) for shape in (old, new))
    assert (names.command_breaks(before, after) == []) == is_safe
