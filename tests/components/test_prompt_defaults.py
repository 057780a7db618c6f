"""What a file that gives no formatter or no stop words is served with, and what a deployed stack keeps."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from cli.main import app
from components.planning.planner import Planner
from stack_state.expiry import _file_digest
from stack_state.records import SubmissionRecord
from submission.errors import RefusedError
from submission.platform import Platform
from submission.reading import parse_submission, to_yaml
from submission.settings.serving import PredictorConfig
from submission.spec import Formatter, Spec
from submission.stored import restore
from tests.cli.chat_templates import CHATML
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier

OWN, FIVE = Formatter(chat_template=True), Formatter()
CUSTOM = {"response_template": "{bot_name} says:"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    plain, judge = tiny_checkpoint(folder / "plain"), tiny_classifier(folder / "judge", "llama")
    (judge / "chat_template.jinja").write_text(CHATML)
    for name, template in (("chat", CHATML), ("tuned", CHATML + "{# tuned #}"), ("broken", "{% for")):
        (shutil.copytree(plain, folder / name) / "chat_template.jinja").write_text(template)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLIPWAY_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture
def plan(models):
    def make(model="chat", previous=None, platform=None, words=None, **fields):
        params = fields.pop("generation_params", {}) | ({} if words is None else {"stopping_words": words})
        spec = Spec(model_repo=str(models / model), generation_params=params, **fields)
        return stored(Planner(platform or Platform(), previous).plan(spec, "a").model_dump(mode="json"))

    return make


def stored(document):
    return SubmissionRecord.read(json.dumps({"plan": document})).plan


def as_earlier_releases_stored(plan):
    """They wrote every field of the spec, and none of the later facts."""
    document = plan.model_dump(mode="json", exclude={"defaults"})
    document["spec"] = plan.resolved_spec.model_dump(mode="json")
    del document["model"]["facts"]["builder_version"], document["model"]["facts"]["has_chat_template"]
    return stored(document)


def served(plan):
    """Returns the formatter and the stop words as a pod reads them."""
    config = PredictorConfig.model_validate_json(plan.pod_config)
    return config.formatter, config.generation_params.stopping_words


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        ("chat", {}, (OWN, ())),
        ("plain", {}, (FIVE, ("\n",))),
        ("chat", {"formatter": {"chat_template": True}}, (OWN, ())),
        ("chat", {"words": ["\n"]}, (OWN, ("\n",))),
        ("chat", {"formatter": {}}, (FIVE, ("\n",))),
        ("chat", {"formatter": {"chat_template": False}}, (FIVE, ("\n",))),
        ("chat", {"formatter": CUSTOM, "words": []}, (Formatter(**CUSTOM), ())),
        ("broken", {"formatter": {}}, (FIVE, ("\n",))),
    ],
)
def test_a_new_stack(plan, model, fields, expected):
    assert served(plan(model, **fields)) == expected


def test_a_template_that_does_not_work_is_refused_and_not_replaced(plan):
    with pytest.raises(RefusedError, match=r"its chat template cannot be rendered.*five templates"):
        plan("broken")


def test_a_reward_model_gets_its_own_template_unless_someone_gives_a_formatter(plan, models):
    judge = str(models / "judge")
    assert plan(reward_repo=judge).predictor.reward_formatter == OWN
    assert plan(reward_repo=judge, reward_formatter={}).predictor.reward_formatter == FIVE
    platform = Platform(default_reward={"repo": judge, "formatter": CUSTOM})
    assert plan(platform=platform).predictor.reward_formatter == Formatter(**CUSTOM)
    old = as_earlier_releases_stored(plan(reward_repo=judge, reward_formatter={}))
    assert plan(previous=old, reward_repo=judge).revision == old.revision


@pytest.mark.parametrize("fields", [{}, {"formatter": {"chat_template": True}}])
def test_a_stack_of_an_earlier_release_keeps_its_prompt_through_later_updates(plan, fields):
    old = as_earlier_releases_stored(plan(**{"formatter": {}} | fields, words=["\n"]))
    first = plan(previous=old, **fields)
    assert (first.revision, first.pod_config, first.format) == (old.revision, old.pod_config, old.format)
    warmer = plan(previous=first, generation_params={"temperature": 0.5}, **fields)
    assert served(warmer) == served(plan("tuned", previous=warmer, **fields)) == served(old)
    spelt_out = Planner(Platform(), old).plan(old.spec, "a")
    assert plan(previous=spelt_out, **fields).revision == old.revision


def test_the_file_can_say_otherwise(plan):
    old = as_earlier_releases_stored(plan(formatter={}))
    assert served(plan(previous=old, words=[])) == (FIVE, ())
    moved = plan(previous=old, formatter={"chat_template": True})
    assert served(moved) == (OWN, ())
    assert plan(previous=moved).revision == moved.revision
    assert served(plan(previous=moved, formatter=CUSTOM)) == (Formatter(**CUSTOM), ("\n",))


def test_a_field_that_is_removed_takes_todays_default(plan):
    assert served(plan(previous=plan(formatter={}, words=["\n"]))) == (OWN, ())
    assert served(plan(previous=as_earlier_releases_stored(plan(formatter=CUSTOM, words=["x"])))) == (OWN, ())


def test_another_model_gets_a_prompt_that_it_has(plan):
    assert served(plan("plain", previous=plan("chat"))) == (FIVE, ("\n",))
    assert served(plan("chat", previous=plan("plain"))) == (OWN, ())


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("", set()),
        ("formatter:\ngeneration_params: {stopping_words: , top_k: 3}", set()),
        ("formatter: {chat_template: false}", {"formatter"}),
        ('reward_formatter: {}\ngeneration_params: {stopping_words: ["\\n"]}', {"reward_formatter", "stopping_words"}),
    ],
)
def test_writing_a_spec_out_keeps_what_is_given_and_what_is_not(tmp_path, text, given):
    def read(text):
        return parse_submission(text, tmp_path / "a.yaml").spec

    spec = read(f"model_repo: a/b\n{text}")
    recorded = restore(Spec, spec.model_dump_json())
    for copy in (spec, read(to_yaml(spec)), read(spec.model_dump_json()), read(to_yaml(recorded))):
        assert {name for name in ("formatter", "reward_formatter", "stopping_words") if copy.is_explicit(name)} == given


def test_the_record_has_the_digest_of_its_file(plan, models):
    platform, file = Platform(), Spec(model_repo=str(models / "chat"))
    for each in (plan(), as_earlier_releases_stored(plan(formatter={}))):
        assert _file_digest(each.spec, "a", platform) == _file_digest(file, "a", platform)


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("chat", "Prompt: the model's own chat template; no stop words"),
        ("plain", 'Prompt: the five default templates, since the model has no chat template; stop words "\\n"'),
    ],
)
def test_check_says_which_prompt_is_used(models, tmp_path, model, line):
    (tmp_path / "a.yaml").write_text(f"model_repo: {models / model}")
    assert line in CliRunner().invoke(app, ["check", str(tmp_path / "a.yaml")]).stdout.splitlines()


def test_checks_json_reads_back_as_the_same_prompt(models, tmp_path, plan):
    (file := tmp_path / "a.yaml").write_text(f"model_repo: {models / 'chat'}\nsubmission_id: a")
    online, offline = (CliRunner().invoke(app, ["check", str(file), "--json", *more]) for more in ([], ["--offline"]))
    assert json.loads(online.stdout)["formatter"]["chat_template"] and "formatter" not in json.loads(offline.stdout)
    for result in (online, offline):
        assert Planner(Platform()).plan(parse_submission(result.stdout, file).spec, "a").revision == plan().revision
