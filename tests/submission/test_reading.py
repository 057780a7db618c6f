import codecs
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submission.errors import RefusedError
from submission.names import submission_id, version_from_id
from submission.platform import Platform
from submission.reading import parse_submission, read_platform, read_submission, to_yaml, with_derived_fields
from submission.spec import Spec

YAML = """\
model_repo: acme/chat
formatter:
  bot_template: "«{bot_name}» {message}\\n"
generation_params:
  temperature: 0.5
  stopping_words: ["\\n", "\\n\\n", "\\nYou:"]
"""
RECORD = """\
acme-chat

submission_id: acme-chat_v3
formatter: {'bot_template': '«{bot_name}» {message}\\n', 'truncate_by_message': False}
generation_params: {'temperature': 0.5, 'stopping_words': ['\\n', '\\n\\n', '\\nYou:'], 'best_of': 8}
model_repo: acme/chat
best_of: 8
model_size: 7B
status: failed
timestamp: 2025-01-01T00:00:00+00:00
Resubmit model
model_repo: only/a-log-line
error: it broke
"""
JSON = json.dumps(
    {
        "model_repo": "acme/chat",
        "formatter": {"bot_template": "«{bot_name}» {message}\n"},
        "generation_params": {"temperature": 0.5, "stopping_words": ["\n", "\n\n", "\nYou:"]},
    },
    indent="\t",
)
SAVERS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a bom": lambda text: text.encode("utf-16-be"),
    "fenced": lambda text: f"```yaml\n{text}\n```\n".encode(),
    "no-break spaces": lambda text: re.sub(r"(?m)^ *\w+: ?", lambda key: key[0].replace(" ", "\xa0"), text).encode(),
    "indented": lambda text: "".join(f"  {line}" for line in text.splitlines(keepends=True)).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, reader=read_submission, *more):
        path = tmp_path / "file.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path, *more)

    return read


def refusal(read, *arguments):
    with pytest.raises(RefusedError) as caught:
        read(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("text", [YAML, RECORD, JSON], ids=["yaml", "record", "json"])
def test_every_format_and_encoding_reads_the_same(read, text, saver):
    file = read(SAVERS[saver](text))
    assert file.spec.model_repo == "acme/chat"
    assert file.spec.formatter.bot_template == "«{bot_name}» {message}\n"
    assert file.spec.generation_params.stopping_words == ("\n", "\n\n", "\nYou:")
    assert file.spec.generation_params.temperature == 0.5
    assert not file.warnings


def test_a_record_keeps_its_id_and_notes_what_it_ignored(read):
    file = read(RECORD)
    assert file.submission_id == "acme-chat_v3"
    assert file.notes == ("Ignored, since they are not settings: best_of, model_size, status, timestamp.",)


@pytest.mark.parametrize("status", ["", "status: deployed\n"], ids=["file", "record"])
@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("quantization: fp8", "profile"),
        ("Quantisation-Config: {bits: 4}", "profile"),
        ("load_in_4bit: true", "profile"),
        ("torch_dtype: float16", "profile"),
        ("adapter_repo: a/lora", "model_repo, which takes a LoRA"),
        ("loraPath: a/lora", "model_repo, which takes a LoRA"),
        ("base_model: a/c", "base_repo"),
        ("branch: dev", "model_revision"),
        ("sampling_params: {top_k: 1}", "generation_params"),
        ("max_new_tokens: 9", "generation_params.max_output_tokens"),
        ("generation_params: {max_tokens: 9}", "max_output_tokens"),
        ("generation_params: {repeat_penalty: 1.1}", "repetition_penalty"),
        ("generation_params: {stop: [x]}", "stopping_words"),
    ],
)
def test_another_tools_name_for_a_setting_is_an_error_that_names_ours(read, line, ours, status):
    assert f"did you mean {ours}" in refusal(read, f"model_repo: a/b\n{status}{line}\n")


def test_one_penalty_is_not_offered_for_another(read):
    assert "did you mean" not in refusal(read, "model_repo: a/b\ngeneration_params: {length_penalty: 1}\n")
    assert "mean presence_penalty" in refusal(read, "model_repo: a/b\ngeneration_params: {presense_penalty: 1}\n")


def test_the_settings_of_chat_front_ends_are_read_and_unused_ones_are_not_stored(read):
    text = "model_repo: a/b\ngeneration_params: {'repetition_penalty': 1.1, 'min_tokens': 100, 'seed': -1%s}\n"
    params = read(text % ", 'max_output_tokens': 100").spec.generation_params
    assert (params.repetition_penalty, params.min_tokens, params.seed) == (1.1, 100, None)
    assert read("model_repo: a/b\ngeneration_params:\n  seed: -1\n").spec.generation_params.seed is None
    assert "min_tokens is 100, but a reply has at most 64 tokens" in refusal(read, text % "")
    assert not {"min_tokens", "repetition_penalty"} & set(type(params)().model_dump())


def test_a_record_without_title_or_log_still_has_newlines(read):
    file = read("model_repo: a/b\ngeneration_params: {'stopping_words': ['\\n']}\n")
    assert file.spec.generation_params.stopping_words == ("\n",)


def test_real_records_where_they_are_at_hand(root):
    records = sorted((root.parent / "shared" / "records").glob("*.txt"))
    if not records:
        pytest.skip("no real records beside the checkout")
    for path in records:
        file = read_submission(path, Platform())
        assert file.submission_id == submission_id(file.spec.model_repo, version_from_id(file.submission_id))
        assert file.spec.generation_params.stopping_words[0] == "\n"
        assert not file.warnings


def test_a_record_cut_in_pasting_is_refused(read):
    assert "cut or wrapped" in refusal(read, RECORD.replace(", 'best_of': 8}", ","))
    assert "line 5 is not" in refusal(read, RECORD.replace("False}\n", "False}\nstray words\n"))


def test_all_errors_come_at_once(read):
    text = """\
model_repo: not a repo
model_revison: main
profile: w3
temperature: 1
generation_params: {top_p: 0, temprature: 1, best_of: 65, top_k: 1, top_k: 2, min_p: .nan}
formatter: {bot_template: "{bot_name.__class__}{mesage}"}
"""
    message = refusal(read, text, read_submission, Platform())
    for expected in [
        "has 10 problems",
        "model_repo is 'not a repo': must be a Hugging Face repo id",
        "model_revison is not a field: did you mean model_revision?",
        "profile is 'w3': must be 'w8a16'",
        "temperature belongs under generation_params",
        "generation_params.top_p is '0': must be greater than 0",
        "generation_params.temprature is not a field: did you mean temperature?",
        "generation_params.best_of is 65: this platform allows at most 64",
        "top_k is given twice",
        "generation_params.min_p is '.nan'",
        "uses {mesage}",
    ]:
        assert expected in message


@pytest.mark.parametrize(
    "text",
    [
        "model_repo: a/b\nmodel_repo: a/c\n",
        '{"model_repo": "a/b", "model_repo": "a/c"}',
        "title\nmodel_repo: a/b\nmodel_repo: a/c\n",
        "title\nmodel_repo: a/b\ngeneration_params: {'top_k': 1, 'top_k': 2}\n",
    ],
)
def test_a_duplicate_key_is_an_error(read, text):
    assert "given twice" in refusal(read, text)


def test_a_backslash_and_an_n_gets_a_warning(read):
    file = read("model_repo: a/b\ngeneration_params:\n  stopping_words: ['\\n']\nformatter:\n  prompt_template: 'x\\n'")
    assert file.spec.generation_params.stopping_words == ("\\n",)
    assert [warning.split()[0] for warning in file.warnings] == [
        "generation_params.stopping_words[0]",
        "formatter.prompt_template",
    ]


def test_values_are_read_as_typed(read):
    spec = read(
        "model_repo: a/b\nmodel_revision: 0123456\nmodel_name: 1.10\n"
        "generation_params:\n  stopping_words: [No]\n  top_k: 010\n  min_p: 1e-2"
    ).spec
    assert (spec.model_revision, spec.model_name) == ("0123456", "1.10")
    assert spec.generation_params.stopping_words == ("No",)
    assert (spec.generation_params.top_k, spec.generation_params.min_p) == (10, 0.01)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        ("a: " + "[" * 100_000, "nest"),
        ('{"a":' * 50_000, "nest"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "aliases"),
        ("formatter: &a {<<: *a}", "aliases"),
        ("model_repo: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("title\nmodel_repo: a/b\nformatter: {'a': open('x')}", "not a whole Python dictionary"),
        ("model_repo: a/b\nformatter:\n\tbot_template: x", "Indent with spaces"),
        ('{\n// why\n"model_repo": "a/b",\n"profile": "fp8"}', "Remove the // comments"),
        ("model_repo: a/b\n---\nmodel_repo: a/c", "expected a single document"),
        (b"model_repo: a/b\nmodel_name: caf\xe9", "line 2: this is not UTF-8"),
        ("- a/b", "holds a list"),
        ("", "model_repo is required"),
        ('{"model_repo": "a/b", "generation_params": {"best_of": true}}', "must be a number"),
        ('{"model_repo": "a/b", "formatter": {"response_template": "\\ud800"}}', "valid Unicode"),
        ("model_repo: a/b\nimage: evil\nmodel_revision: ../../x", "must be a branch"),
        ("model_repo: https://example.com/a/b", "must be a Hugging Face repo id"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(read, content, cause):
    assert cause in refusal(read, content)


@pytest.mark.parametrize(
    ("typed", "repo", "revision"),
    [
        ("https://huggingface.co/acme/Chat/", "acme/Chat", "main"),
        ("hf.co/acme/chat?library=transformers", "acme/chat", "main"),
        ("https://huggingface.co/acme/chat/tree/refs/pr/3", "acme/chat", "refs/pr/3"),
        ("https://huggingface.co/acme/chat/tree/refs%2Fpr%2F3/", "acme/chat", "refs/pr/3"),
        ("https://huggingface.co/acme/chat/tree/team%2Ftry", "acme/chat", "team/try"),
        ("https://huggingface.co/gpt2/tree/v2", "gpt2", "v2"),
    ],
)
def test_urls(read, typed, repo, revision):
    spec = read(f"model_repo: {typed}").spec
    assert (spec.model_repo, spec.model_revision) == (repo, revision)


def test_a_folder_lies_beside_the_file_and_is_refused_on_a_cluster(read, tmp_path):
    (tmp_path / "models" / "mine").mkdir(parents=True)
    assert read("model_repo: models/mine").spec.model_repo == str(tmp_path / "models" / "mine")
    cluster = Platform(target="kubernetes", namespace="n", image="i", models_bucket="aaa", rewards_bucket="bbb")
    assert "builds only from the Hub" in refusal(read, "model_repo: /etc", read_submission, cluster)


def test_a_name_may_hold_any_script_or_emoji(read):
    assert read('model_repo: a/b\nmodel_name: " 猫\xa0👩\u200d🎨 "').spec.model_name == "猫\xa0👩\u200d🎨"


def test_derived_fields():
    spec = with_derived_fields(Spec(model_repo="Acme/chat"), "acme-chat_v2")
    assert (spec.submission_id, spec.model_name, spec.developer_uid) == ("acme-chat_v2", "acme-chat_v2", "acme")


@given(st.lists(st.text(min_size=1, max_size=20), max_size=4))
def test_a_written_file_reads_back_the_same(tmp_path_factory, words):
    spec = Spec(model_repo="a/b", model_revision="1e5", generation_params={"stopping_words": words, "min_p": 1e-7})
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(to_yaml(spec), encoding="utf-8")
    assert read_submission(path).spec == spec


def test_a_platform_takes_its_defaults_from_its_target(read):
    five = "target: kubernetes\nnamespace: n\nimage: i\nmodels_bucket: aaa\nrewards_bucket: bbb\n"
    cluster = read(five, read_platform)
    assert (cluster.gate.requests, cluster.gate.timeout, cluster.gate.latency) == (20, 12, {"p90": 5})
    assert cluster.serving.engine == "vllm"
    local = read("gate: {latency: {p50: 2.0}}", read_platform)
    assert local.gate.latency == {"p50": 2}
    assert local.gate.timeout > cluster.gate.timeout
    assert Platform.model_validate_json(cluster.model_dump_json()) == cluster


def test_platform_errors(read):
    assert "also needs namespace, image" in refusal(read, "target: kubernetes", read_platform)
    message = refusal(read, "s3: {endpont: x}\nmodels_bucket: A_B\ngaet: {}", read_platform)
    assert "s3.endpont is not a field: did you mean endpoint?" in message
    assert "models_bucket is 'A_B'" in message
    assert "did you mean gate?" in message
    assert "a name of its own" in refusal(read, "serving_classes: [{name: a}, {name: a}]", read_platform)
    message = refusal(read, "serving_classes: [{name: a, gpus: many}]", read_platform)
    assert "serving_classes[0].gpus is 'many'" in message and "at least 1" not in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("{a: false, b: No, c: on, d: None, e: null}", {"a": False, "b": False, "c": True, "d": None, "e": None}),
        (
            "{a: 3, b: -0.5, c: 1e3, d: 007, e: [1, {f: true}]}",
            {"a": 3, "b": -0.5, "c": 1e3, "d": "007", "e": [1, {"f": True}]},
        ),
        ("{a: 'false', b: \"1e3\", c: low, d: 2026-12-25}", {"a": "false", "b": "1e3", "c": "low", "d": "2026-12-25"}),
        ("{'a': False, 'b': 2, 'c': None, 'd': 'no'}", {"a": False, "b": 2, "c": None, "d": "no"}),
    ],
)
def test_a_templates_arguments_have_the_types_that_they_look_like(tmp_path, typed, meant):
    path = tmp_path / "a.yaml"
    path.write_text(f"model_repo: a/b\nformatter:\n  chat_template: true\n  chat_template_kwargs: {typed}\n")
    spec = read_submission(path).spec
    assert json.dumps(spec.formatter.chat_template_kwargs) == json.dumps(meant)
    path.write_text(to_yaml(spec))
    assert json.dumps(read_submission(path).spec.formatter.chat_template_kwargs) == json.dumps(meant)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_repo: a/b\nmodel_subfolder: ../c", "must be a path inside the repo"),
        ("model_repo: hf.co/a/b/tree/main/%2E%2E/c", "must be a path inside the repo"),
        ("model_repo: hf.co/a/b/tree/main/c\nmodel_subfolder: d", "names the subfolder c, but model_subfolder is 'd'"),
        ("model_repo: a/b\nsubfolder: c", "did you mean model_subfolder"),
        ("model_repo: a/b\nbase_subfolder: c", "base_subfolder is set, but base_repo is not"),
        ("model_repo: a/b\nreward_base_repo: c/d", "reward_base_repo is set, but reward_repo is not"),
        ("model_repo: a/b\nreward_base_model: c/d", "did you mean reward_base_repo"),
    ],
)
def test_a_subfolder_or_a_base_that_cannot_be_meant(tmp_path, text, message):
    with pytest.raises(RefusedError, match=message):
        parse_submission(text, tmp_path / "a.yaml")
