"""A value means the same whatever else its file holds."""

import re
from functools import reduce
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submission.errors import RefusedError
from submission.reading import parse_submission, read_platform
from submission.records import parse_record

STOPS = "generation_params.stopping_words"
# What is written, the field that it sets, and its value.
MEANINGS = [
    (r"generation_params: {'stopping_words': ['\n', 'it\'s', '# {']}", STOPS, ("\n", "it's", "# {")),
    (r"""generation_params: {"stopping_words": ['\n', "<\/s>", "\ud83d\ude00"]}""", STOPS, ("\n", "</s>", "😀")),
    (r"generation_params: {'stopping_words': ['it''s', 1.10, true, '\t']}", STOPS, ("it's", "1.10", "true", "\t")),
    (r"generation_params: {stopping_words: ['\n', None, <<]}", STOPS, ("\\n", "None", "<<")),
    ("generation_params:\n  stopping_words:\n  - '\\n'\n\n  - \"\\n\x85\"", STOPS, ("\\n", "\n\x85")),
    ("generation_params:\n  <<: {'stopping_words': ['\\n\\n']}", STOPS, ("\n\n",)),
    ("generation_params: {'seed': None, 'top_k': 1e1}", "generation_params.top_k", 10),
    (r"formatter: {'response_template': '\n{bot_name}:'}", "formatter.response_template", "\n{bot_name}:"),
    (
        "formatter:\n  response_template: |\n    x: {'a': '\\n'}\n    # b\n  prompt_template: ''",
        "formatter.response_template",
        "x: {'a': '\\n'}\n# b\n",
    ),
    ("reward_formatter: {\n  truncate_by_message: True\n}", "reward_formatter.truncate_by_message", True),
    ("reward_formatter: None", "reward_formatter.truncate_by_message", False),
    *((f"reward_repo: {nothing}", "reward_repo", None) for nothing in ("None", "null", "NULL", "~", "", "# later")),
    ("model_name: 'None'", "model_name", "None"),
    ("model_name: 'it''s # 1'", "model_name", "it's # 1"),
    (r"model_name: 'a\\b'", "model_name", r"a\\b"),
    (r'model_name: "a\/b \ud83d\ude00"', "model_name", "a/b 😀"),
    ("model_name: C#\xa0#1", "model_name", "C#\xa0#1"),
    ("model_name: two\n  lines", "model_name", "two lines"),
    ("model_name: >-\n  two\n  lines\nb: c", "model_name", "two lines"),
    ("developer_uid: &me !!str 007", "developer_uid", "007"),
    ("a: &v v2\nmodel_revision: *v", "model_revision", "v2"),
    ("model_revision: 1.10", "model_revision", "1.10"),
    ('"profile" : none', "profile", "none"),
    ("status: failed", "profile", "w8a16"),
    ("extra:\n  profile: fp8", "profile", "w8a16"),
    ("tags: {'a': ['\\n']}", "submission_id", None),
]
fields = st.lists(st.sampled_from(MEANINGS), min_size=1, max_size=6, unique_by=lambda each: each[1].split(".")[0])


def spec_of(text):
    return parse_submission(text, Path("file.yaml")).spec


@settings(max_examples=200)
@given(fields, st.data())
def test_neighbours_never_change_a_value(fields, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    lines = data.draw(st.permutations(["model_repo: a/b", *(written for written, _, _ in fields)]))
    text = one_of("", "---\n", "# {'a'\n", "A title\n\n", "a-title\n\n")
    text += "".join(line + one_of("\n", "\n\n", "  # it's }\n", "\n# a: b\n") for line in lines)
    text += one_of("", "Resubmit model\nprofile: fp8\n\x1b[0m {")
    spec = spec_of(re.sub("(?m)^(?!---)", one_of("", "  "), text))
    for _, field, value in fields:
        assert reduce(getattr, field.split("."), spec) == value


@pytest.mark.parametrize(("written", "field", "value"), MEANINGS)
def test_a_record_just_as_printed_means_the_same(written, field, value):
    spec = spec_of(f"a-title\n\nmodel_repo: a/b\n{written}\nResubmit model\nprofile: fp8\n")
    assert reduce(getattr, field.split("."), spec) == value


@pytest.mark.parametrize(
    "text",
    [
        r"default_reward: {'repo': 'a/b', 'formatter': {'response_template': '\n'}}",
        r"default_reward: {repo: a/b, formatter: {'response_template': '\n'}}",
        r"{'default_reward': {'repo': 'a/b', 'formatter': {'response_template': '\n'}}, 'backend': None}",
        "default_reward:\n  repo: a/b\n  formatter: {'response_template': '\\n'}\nbackend: None",
    ],
)
def test_a_platform_file_follows_the_same_rules(tmp_path, text):
    (tmp_path / "platform.yaml").write_text(text)
    platform = read_platform(tmp_path / "platform.yaml")
    assert (platform.default_reward.formatter.response_template, platform.backend) == ("\n", None)


@pytest.mark.parametrize("name", ["[RP] v2: final", "@me", "*star*", "*star", "{x}", "'twas", "> a", "!x", "- a"])
def test_a_record_needs_no_quotes(name):
    assert spec_of(f"title\nmodel_repo: a/b\n  model_name:\t{name}\nstatus: x").model_name == name


def test_a_records_fields_as_plain_data():
    problems = []
    data = parse_record("title\nmodel_repo: 'a\\'b'\nformatter: {'a': '\\n'}\nResubmit model\nb: c", problems)
    assert (data, problems) == ({"model_repo": "a'b", "formatter": {"a": "\n"}}, [])


@pytest.mark.parametrize("title", ["", "title"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("profile: None", "line 3, is None: write none"),
        (r"generation_params: {top_k: 1, 'stopping_words': ['\n']}", "line 3, has a backslash in single quotes"),
        (r"""formatter: {"response_template": 'it''s\n'}""", "put the text in double quotes"),
        ("profile fp8", "line 3 looks like a setting"),
        ("generation_params\n  top_k: 1", "line 3 looks like a setting"),
        ("model_revision = v2", "line 3 looks like a setting"),
        ("stray words\nmodel_name: a", "line 3 is not a `key: value` line"),
        ("generation_params:\n  top_k: 1\ntop_p 0.5", "line 5 is not a `key: value` line"),
    ],
)
def test_what_is_ambiguous_or_would_be_dropped_is_refused(title, line, words):
    with pytest.raises(RefusedError, match=words):
        spec_of(f"{title}\nmodel_repo: a/b\n{line}")
