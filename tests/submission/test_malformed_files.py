"""Whatever a file holds, reading it gives a value or a refusal that names it."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submission.errors import RefusedError
from submission.escaping import escaped
from submission.platform import Platform
from submission.reading import parse_submission, read_platform, read_submission, to_yaml, with_derived_fields
from tests.submission.test_gate import LINE
from tests.submission.test_reading import JSON, RECORD, YAML

PLATFORM = "gate: {latency: {p50: 2}}\nserving_classes:\n  - &a {name: a, env: {'A': 'b'}}\n  - {<<: *a, name: b}\n"
TAGS = "int float bool null str binary timestamp set omap pairs seq map merge value python/tuple python/name:os.sep"
WORDS = r"""a/b . ./x ~/x 1 -1 0.5 1e999 .nan 0x1f 1:2 1_0 1j ... None null ~ true << = *a '' "" 'a''b' '\n' b'\xff'
"\ud800" '\udc80' "\0" "\UFFFFFFFF" "\x" "\e[2J" '{message}' 2024-13-45 () (1,) {1,2} {**a} f'{a}' -'a' """
ODD = ["9" * 5000, "0x" + "f" * 5000, "猫" * 100, "\0", "\x1b", "\x85", "\u2028", "\ufeff", "\t", "|\n  a", "# a", ""]
KEYS = """model_repo reward_repo model_revision profile model_name formatter response_template generation_params seed
stopping_words temperature max_input_tokens status x << gate latency p50 conversations backend cluster build env"""

keys = st.builds(str.format, st.sampled_from(["{}", "'{}'", '"{}"']), st.sampled_from(KEYS.split()))
values = st.recursive(
    st.sampled_from(WORDS.split() + ODD),
    lambda inner: (
        st.builds(
            "{} {}".format, st.sampled_from(["&a", "!", "!x", "!bare", *(f"!!{tag}" for tag in TAGS.split())]), inner
        )
        | st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.lists(st.builds("{}: {}".format, keys | inner, inner), max_size=3).map(lambda p: f"{{{', '.join(p)}}}")
        | st.builds("\n{}: {}".format, keys, inner).map(lambda block: block.replace("\n", "\n  "))
    ),
    max_leaves=6,
)
written = st.builds(
    lambda start, lines: (start + "\n".join(lines)).encode(),
    st.sampled_from(["", "model_repo: a/b\n", "title\nmodel_repo: a/b\n"]),
    st.lists(st.builds("{}: {}".format, keys | values, values), min_size=1, max_size=2),
)


@st.composite
def damaged(draw):
    data = draw(st.sampled_from([YAML, RECORD, JSON, PLATFORM, LINE])).encode(
        draw(st.sampled_from(["utf-8", "utf-16"]))
    )
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3) | values.map(str.encode)) + data[start + draw(st.integers(0, 9)) :]


def refusals(folder, data):
    """Returns the errors from reading `data` as a submission, a platform file and conversations."""
    path, platform = folder / "file.yaml", folder / "platform.yaml"
    path.write_bytes(data)
    platform.write_text("gate: {conversations: file.yaml}")

    def as_submission():
        file = read_submission(path, Platform())
        assert parse_submission(to_yaml(file.spec), path).spec == file.spec
        return with_derived_fields(file.spec, file.submission_id)

    messages = []
    for read in (as_submission, lambda: read_platform(path), lambda: read_platform(platform)):
        try:
            document = read()
        except RefusedError as error:
            messages.append(message := str(error))
            assert "file.yaml" in message and escaped(message, prose=True) == message and len(message) < 50_000
        else:
            messages.append("")
            assert json.loads(document.model_dump_json()) == document.model_dump(mode="json")
    return messages


@settings(max_examples=300)
@given(written | damaged())
def test_any_file_is_read_or_refused(tmp_path_factory, data):
    as_submission, as_platform, _ = refusals(tmp_path_factory.getbasetemp(), data)
    assert as_submission or as_platform, "no file is both"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *(
            (f"x: !!{tag} {value}", f"line 2, column 4: the value is not a valid !!{tag}")
            for tag, value in [
                ("bool", "maybe"),
                ("timestamp", "soon"),
                ("int", "''"),
                ("float", "x"),
                ("int", "9" * 500),
            ]
        ),
        ("x: !!binary é", "line 2, column 4: failed to convert base64"),
        ("x: !!set [a]", "line 2, column 4: expected a mapping"),
        ("x: !!omap [a]", "line 2, column 12: while constructing an ordered map"),
        ("[a]: b", "line 2, column 1: while constructing a mapping, found unhashable key"),
        ("<<: a", "line 2, column 5: while constructing a mapping, expected a mapping"),
        ('x: "\\UFFFFFFFF"', "line 2, column 7: found an escape or a number that is out of range"),
        ('x: "\\ud800"', "line 2, column 4: text must be valid Unicode"),
        ("reward_repo: ./latin", "path is not UTF-8"),
        ("x: a\0", "line 2, column 5: found a NUL"),
        ("x: a\x1b", r"line 2, column 4: found the control character \x1b"),
        ("formatter: {~: a}", "formatter.None"),
        ("generation_params: {'seed': 0x" + "f" * 5000 + "}", "generation_params.seed is '0xfff"),
        ("generation_params: {'stopping_words': ['\\n', ...]}", "on line 2, is not a whole Python dictionary"),
        ("generation_params: {'seed': 1, **x}", "on line 2, is not a whole Python dictionary"),
        ("reward_repo: " + "猫" * 100, "must be a Hugging Face repo id"),
        ("reward_repo: ./loop", "loop of symbolic links"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_a_refusal_gives_the_cause(tmp_path, line, cause):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "latin").symlink_to("caf\udce9")
    assert cause in refusals(tmp_path, f"model_repo: a/b\n{line}".encode())[0]


@pytest.mark.parametrize("text", [r'{"backend": "\udc80"}', r"route: {'annotations': {'\udc80': 'a'}}"])
def test_a_platform_that_could_not_be_stored_is_refused(tmp_path, text):
    assert "half of a surrogate pair" in refusals(tmp_path, text.encode())[1]


@pytest.mark.parametrize(
    "words",
    ["!!set {d, c, b, <<<}", "{'d', 'c', 'b', '<<<'}", "('d', u'c', b'b', r'<<<')", "[!!binary ZA==, c, b, <<<]"],
)
def test_unusual_lists_keep_their_order(tmp_path, words):
    file = parse_submission(f"model_repo: a/b\ngeneration_params: {{'stopping_words': {words}}}", tmp_path)
    assert file.spec.generation_params.stopping_words == ("d", "c", "b", "<<<")


@pytest.mark.parametrize(
    "text",
    [
        "\r" * 1_000_000,
        "title\nmodel_repo: a" + " " * 300_000 + "b",
        "x: !!int " + "1:" * 200_000 + "1",
        f"x: &a {'a' * 300_000}\nstatus: a\ngeneration_params: {{}}\nseed: [{'*a,' * 15_000}]",
        json.dumps({f"k{number}": 1 for number in range(70_000)}),
        "title\nmodel_repo: a/b\n" + "".join(f"k{number}: v\n" for number in range(100_000)),
        "title\nmodel_repo: a/b\n" + "".join(f"k{n}_params: {{'a': [{'1e3,' * 45}]}}\n" for n in range(5000)),
    ],
    ids=["line ends", "spaces", "base 60", "aliases of a long text", "keys", "fields", "dictionaries"],
)
def test_a_large_file_is_refused_quickly(tmp_path, text):
    (tmp_path / "file.yaml").write_text(text)
    start = time.process_time()
    with pytest.raises(RefusedError, match=r"file\.yaml"):
        read_submission(tmp_path / "file.yaml")
    assert time.process_time() - start < 10
