import unicodedata

import pytest

from submission.escaping import escaped

EVERY_CHARACTER = "".join(map(chr, range(0x110000)))


@pytest.mark.parametrize("prose", [False, True])
@pytest.mark.parametrize("text", ["猫が好き", "👩\u200d🎨 ❤\ufe0f\u200d🔥", "می\u200cروم", 'C:\\it\'s "é"'])
def test_any_script_and_emoji_stay_readable(text, prose):
    assert escaped(text, prose=prose) == text


@pytest.mark.parametrize("prose", [False, True])
def test_what_a_terminal_would_obey_is_spelt_out(prose):
    assert escaped("\x1b[2J\r\x9b\0\u202e\u2028\ud800", prose=prose) == r"\x1b[2J\r\x9b\x00\u202e\u2028\ud800"


def test_only_prose_keeps_its_layout():
    text = "Oui\xa0!\n\t猫\u3000a\u200db\u200b"
    assert escaped(text, prose=True) == text
    assert escaped(text) == r"Oui\xa0!\n\t猫\u3000a\u200db\u200b"


def test_no_character_slips_through():
    assert {c for c in escaped(EVERY_CHARACTER) if not c.isprintable()} == {"\u200c", "\u200d"}
    assert {c for c in escaped(EVERY_CHARACTER, prose=True) if unicodedata.category(c) in ("Cc", "Cs")} == {"\n", "\t"}
