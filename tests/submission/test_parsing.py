"""A value means the same whatever else its file holds."""

import re
from functools import reduce
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submission.errors import RefusedError
from submission.parsing.documents import parse_document
from submission.parsing.scalars import resolve_scalars
from submission.reading import parse_submission, read_platform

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
    ("generation_params: {'seed': 0x1f}", "generation_params.seed", 31),
    ("generation_params: {'seed': None}", "generation_params.seed", None),
    (r"generation_params: {'stopping_words': [None, 0x1f, 1e3, '\1']}", STOPS, ("None", "0x1f", "1e3", r"\1")),
    ("formatter: {'response_template': None}", "formatter.response_template", "{bot_name}:"),
    ("profile: None", "profile", "w8a16"),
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


def parse_spec(text):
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
    spec = parse_spec(re.sub("(?m)^(?!---)", one_of("", "  "), text))
    for _, field, value in fields:
        assert reduce(getattr, field.split("."), spec) == value


@pytest.mark.parametrize(("written", "field", "value"), MEANINGS)
def test_a_record_just_as_printed_means_the_same(written, field, value):
    spec = parse_spec(f"a-title\n\nmodel_repo: a/b\n{written}\nResubmit model\nprofile: fp8\n")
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
    platform = parse_platform(tmp_path, text)
    assert (platform.default_reward.formatter.response_template, platform.backend) == ("\n", None)


def parse_platform(folder, text):
    (folder / "platform.yaml").write_text(text)
    return read_platform(folder / "platform.yaml")


@pytest.mark.parametrize("word", ["None", "0x1f", "1e3", "1_000", "+1", ".5", "1.", "1.10", "00", "1e999", "True"])
def test_a_word_is_text_as_typed_where_text_is_wanted(tmp_path, word):
    text = """\
serving_classes: [{'name': 'a', 'node_selector': {'gpu': @}, 'env': {'X': @}}]
route: {'annotations': {'a': 'b', @: 'c'}}
serving: {'vllm': {'arguments': ['--x', @]}}
"""
    platform = parse_platform(tmp_path, text.replace("@", word))
    assert (platform.serving_classes[0].node_selector, platform.serving_classes[0].env) == ({"gpu": word}, {"X": word})
    assert (platform.route.annotations, platform.serving.vllm.arguments) == ({"a": "b", word: "c"}, ("--x", word))


def test_none_is_never_the_text_of_a_named_setting(tmp_path):
    text = "s3: {'region': None, 'endpoint': None}\ngate: {'latency': None, 'max_perplexity': None, 'requests': 1e2}"
    platform = parse_platform(tmp_path, text)
    assert (platform.s3.region, platform.s3.endpoint) == ("us-east-1", None)
    assert (platform.gate.latency, platform.gate.max_perplexity, platform.gate.requests) == ({}, None, 100)


@pytest.mark.parametrize("pattern", [r"/\1", r"\bv\d+\.json"])
def test_a_regular_expression_keeps_its_backslashes(tmp_path, pattern):
    assert parse_platform(tmp_path, f"route:\n  annotations: {{'a': '{pattern}'}}").route.annotations == {"a": pattern}


@pytest.mark.parametrize("title", ["", "title"])
@pytest.mark.parametrize(("profile", "warned"), [("None", True), ("none", False), ("", False)])
def test_profile_none_in_pythons_spelling_gets_a_warning(title, profile, warned):
    file = parse_submission(f"{title}\nmodel_repo: a/b\nprofile: {profile}", Path("file.yaml"))
    assert any("For no quantization, write none" in warning for warning in file.warnings) == warned


@pytest.mark.parametrize("title", ["", "title"])
@pytest.mark.parametrize(
    ("key", "inside", "outside", "other"),
    [
        ("min_p", ".5", ".5", ".6"),
        ("min_p", "0.50", "0.5", "0.05"),
        ("seed", "0x1f", "0x1f", "30"),
        ("stopping_words", "['a', 'b']", '["a","b"]', "['a']"),
    ],
)
def test_a_record_may_repeat_a_setting_in_another_spelling(title, key, inside, outside, other):
    text = f"{title}\nmodel_repo: a/b\nstatus: failed\ngeneration_params: {{'{key}': {inside}}}\n"
    assert parse_spec(f"{text}{key}: {outside}") == parse_spec(text)
    with pytest.raises(RefusedError, match="belongs under generation_params"):
        parse_spec(f"{text}{key}: {other}")


@pytest.mark.parametrize("name", ["[RP] v2: final", "@me", "*star*", "*star", "{x}", "'twas", "> a", "!x", "- a"])
def test_a_record_needs_no_quotes(name):
    assert parse_spec(f"title\nmodel_repo: a/b\n  model_name:\t{name}\nstatus: x").model_name == name


def test_a_records_fields_as_plain_data():
    problems = []
    text = "title\nmodel_repo: 'a\\'b'\nformatter: {'a': '\\n'}\nResubmit model\nb: c"
    data = resolve_scalars(parse_document(text, "The record", problems))
    assert (data, problems) == ({"model_repo": "a'b", "formatter": {"a": "\n"}}, [])


@pytest.mark.parametrize("title", ["", "title"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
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
        parse_spec(f"{title}\nmodel_repo: a/b\n{line}")


@pytest.mark.parametrize("rank", [0, 32])
def test_a_platform_file_sets_the_highest_rank_of_an_unmerged_lora(tmp_path, rank):
    (file := tmp_path / "platform.yaml").write_text(f"engines:\n  max_adapter_rank: {rank}\n")
    assert read_platform(file).engines.max_adapter_rank == rank
