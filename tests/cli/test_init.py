import json
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from checks.preflight.suggested_settings import SuggestedSettings
from cli.commands.init.submission_file import submission_yaml
from cli.main import app
from submission.reading import parse_submission, read_submission
from submission.spec import Formatter, GenerationParams
from tests.cli.chat_templates import CHATML, PHI_3, THINKING
from tests.quantize.test_adapters import adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import running_hub


def slipway(*arguments, code=0):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=512)


@pytest.fixture
def model(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(checkpoint, tmp_path / "Tiny"))


def amend(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_real_model_gets_a_file_that_passes_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = json.loads(slipway("init", "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct", "--json").stdout)
    checked = slipway("check", made["file"], "--json")
    spec = json.loads(checked.stdout)
    assert (made["file"], checked.stderr) == ("smollm2-135m-instruct.yaml", "")
    assert spec["formatter"]["chat_template"] is True
    assert spec["generation_params"]["stopping_words"] == ["<|im_end|>", "<|im_start|>"]


def test_a_base_model_gets_plain_templates_within_its_context_and_the_platforms_limits(model):
    Path("platform.yaml").write_text("limits: {best_of: 2}")
    assert "no chat template" in slipway("init", "Tiny", "--platform", "platform.yaml").stderr
    slipway("check", "tiny.yaml", "--platform", "platform.yaml")
    spec = read_submission(Path("tiny.yaml")).spec
    assert (spec.formatter, spec.generation_params) == (Formatter(), GenerationParams(best_of=2, max_input_tokens=448))
    assert 'model_repo: "./Tiny"' in Path("tiny.yaml").read_text()


@pytest.mark.parametrize("place", ["jinja", "json", "text", "list"])
def test_the_template_is_found_wherever_transformers_keeps_it(model, place):
    named = [{"name": "tool_use", "template": CHATML}, {"name": "default", "template": PHI_3}]
    if place == "jinja":
        (model / "chat_template.jinja").write_text(PHI_3)
    elif place == "json":
        (model / "chat_template.json").write_text(json.dumps({"chat_template": PHI_3}))
    template = {"jinja": CHATML, "json": None, "text": PHI_3, "list": named}[place]
    tokens = {"eos_token": {"content": "<|endoftext|>"}, "added_tokens_decoder": {"7": {"content": "<|halt|>"}}}
    amend(model / "tokenizer_config.json", chat_template=template, **tokens)
    amend(model / "generation_config.json", eos_token_id=[7, 99])
    spec = parse_submission(slipway("init", "Tiny", "-o", "-").stdout, Path("any.yaml")).spec
    assert spec.formatter == Formatter(chat_template=True)
    assert spec.generation_params.stopping_words == ("<|end|>", "<|user|>", "<|endoftext|>", "<|halt|>")
    assert not list(Path().glob("*.yaml"))


def test_a_templates_error_is_quoted_as_a_comment_and_nothing_more(model):
    (model / "chat_template.jinja").write_text("{{ raise_exception('no\\nreward_repo: acme/other\\u2028x: 1') }}")
    assert "cannot be rendered" in slipway("init", "Tiny").stderr
    written = read_submission(Path("tiny.yaml"))
    assert (written.spec.reward_repo, written.spec.formatter, written.notes) == (None, Formatter(), ())


@pytest.mark.parametrize(
    ("template", "arguments", "output_tokens", "note"),
    [
        (THINKING, {"enable_thinking": False}, 64, "reasoning is switched off"),
        (CHATML + "<think>\n", {}, 128, "reasons before it replies"),
    ],
    ids=["switchable", "always"],
)
def test_a_model_that_reasons_is_told_not_to_or_given_room(model, template, arguments, output_tokens, note):
    (model / "chat_template.jinja").write_text(template)
    assert note in slipway("init", "Tiny").stderr
    spec = read_submission(Path("tiny.yaml")).spec
    assert (spec.formatter.chat_template_kwargs, spec.generation_params.max_output_tokens) == (arguments, output_tokens)


def test_a_template_that_always_opens_the_reply_makes_no_word_a_stop_word(model):
    (model / "chat_template.jinja").write_text(CHATML.replace("if add_generation_prompt", "if true"))
    slipway("init", "Tiny")
    assert read_submission(Path("tiny.yaml")).spec.generation_params.stopping_words == ("<|im_end|>", "<|im_start|>")
    assert slipway("check", "tiny.yaml").stderr == ""


def test_an_adapter_gets_the_template_of_its_base(model):
    (model / "chat_template.jinja").write_text(CHATML)
    amend(adapter(Path("lora"), model) / "adapter_config.json", base_model_name_or_path="/where/it/was/trained")
    slipway("init", "lora", "--base", "Tiny")
    assert f"applied to {model} at" in slipway("check", "lora.yaml").stdout
    assert read_submission(Path("lora.yaml")).spec.formatter.chat_template


def test_a_hub_repo_at_a_revision(model, monkeypatch):
    with running_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish("acme/tiny", model, revision="1.10")
        slipway("init", "acme/tiny", "--revision", "1.10", "-o", "new/folder/m.yaml")
        assert hub.weight_bytes == 0
        assert "not on the Hub" in slipway("init", "acme/absent", code=2).stderr
    assert yaml.safe_load(Path("new/folder/m.yaml").read_text())["model_revision"] == "1.10"


def test_refusals_leave_files_alone(model):
    Path("tiny.yaml").write_text("mine")
    assert "--force" in slipway("init", "Tiny", code=2).stderr
    assert "must be a Hugging Face repo id" in slipway("init", "two words", code=2).stderr
    (model / "tokenizer_config.json").write_text("[]")
    assert "not a JSON object" in slipway("init", "Tiny", "--force", code=2).stderr
    (model / "config.json").unlink()
    assert "no config.json" in json.loads(slipway("init", "Tiny", "--force", "--json", code=2).stdout)["error"]
    assert Path("tiny.yaml").read_text() == "mine"


@given(st.text(min_size=1, max_size=30).filter(lambda text: "{" not in text))
def test_any_text_reads_back_as_it_was(text):
    formatter, params = Formatter(response_template=text), GenerationParams(stopping_words=(text, "null"))
    spec = parse_submission(
        submission_yaml("a/b", "main", SuggestedSettings(formatter, params, (text,))), Path("m")
    ).spec
    assert (spec.formatter, spec.generation_params, spec.reward_repo) == (formatter, params, None)


def validator(*arguments):
    schema = json.loads(slipway("schema", *arguments).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_schemas_accept_the_examples_and_what_init_writes(root, model):
    submission, platform = validator(), validator("platform")
    submission.validate(yaml.safe_load(slipway("init", "Tiny", "-o", "-").stdout))
    for check, pattern in ((submission, "*.yaml"), (platform, "platforms/*.yaml")):
        for path in (root / "examples").glob(pattern):
            check.validate(yaml.safe_load(path.read_text()))
    platform.validate({"gate": {"conversations": "chats.jsonl", "max_perplexity": None, "latency": {"p99.9": 8}}})
    validator("conversation").validate({"chat_history": [{"sender": "User", "message": "Hello"}]})


def test_the_schemas_hold_the_bounds_and_the_platforms_limits(tmp_path):
    (tmp_path / "platform.yaml").write_text("limits: {best_of: 2}")
    limited = validator("--platform", str(tmp_path / "platform.yaml"))
    for params in ({"best_of": 3}, {"top_p": 0}, {"seed": -1}, {"temprature": 1}):
        assert not limited.is_valid({"model_repo": "a/b", "generation_params": params})
    assert limited.is_valid({"model_repo": "a/b", "generation_params": {"best_of": 2}})
    for gate in ({"rate": 0}, {"timeout": -1}, {"max_degenerate_rate": 1}):
        assert not validator("platform").is_valid({"gate": gate})
