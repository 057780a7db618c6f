"""Every import, call and command line that the last release documented still works."""

from pathlib import Path

import pytest

from tests.released import names

RELEASED = Path(__file__).with_name("documented_names.tsv")


def test_every_released_name_is_there_and_takes_the_same_calls():
    found = names.breaks(dict(line.split("\t") for line in RELEASED.read_text().splitlines()))
    assert not found, "\n".join(["These would break a user of the release:", *found])


def test_all_breaks_are_reported():
    lost = {
        "fleet.lost:thing": "value",
        "fleet.update:Lost": "class()",
        "fleet.update:Deployed.lost": "value",
        "fleet.core:Fleet.entry": "method(renamed)",
        "slipway up --lost": "flag",
        "python -m serving --port": "flag",
    }
    assert {line.partition(": ")[0] for line in names.breaks(lost)} == set(lost)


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
