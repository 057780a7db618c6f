"""An empty value means the default, for every setting of every kind of file."""

import copy
import json
from itertools import cycle

import pytest

from submission.channel import ChannelSpec
from submission.errors import RefusedError
from submission.parsing.validation_messages import section_model
from submission.platform import Platform
from submission.reading import read_channel, read_platform, read_submission
from submission.settings.gate import QUALITY_RULES
from submission.spec import Spec

TURNED_OFF = {("gate", name) for name in ("latency", "max_perplexity", "max_degenerate_rate", *QUALITY_RULES)}
# What a section needs before it is valid. A list stands for a list of sections.
REQUIRED = {
    "serving_classes": [{"name": "small"}],
    "tolerations": [{"key": "gpu"}],
    "conversations": [{"chat_history": [{"sender": "User", "message": "Hello"}]}],
    "chat_history": [{"sender": "User", "message": "Hello"}],
    "default_reward": {"repo": "a/judge"},
    "gateway": {"name": "public"},
}
FILES = {
    "platform": (Platform, read_platform, {"route": {"host": "{name}.example.com"}}),
    "submission": (Spec, lambda path: read_submission(path).spec, {"model_repo": "a/b"}),
    "channel": (ChannelSpec, read_channel, {"channel": "prod", "traffic": {"a_v1": 100}}),
}


def settings(model, path=()):
    for name, field in model.model_fields.items():
        if not field.is_required():
            yield (*path, name)
        if inner := section_model(field.annotation):
            yield from settings(inner, (*path, name))


def section(document, path):
    for name in path:
        document = document.setdefault(name, copy.deepcopy(REQUIRED.get(name, {})))
        document = document[0] if isinstance(document, list) else document
    return document


def outcome(read, file, text):
    file.write_text(text)
    try:
        return read(file)
    except RefusedError as error:
        return str(error)


@pytest.mark.parametrize("kind", FILES)
def test_every_setting(tmp_path, kind):
    model, read, minimal = FILES[kind]
    for path, empty in zip(sorted(set(settings(model)) - TURNED_OFF), cycle(["", "null", "~"])):
        document = copy.deepcopy(minimal)
        inner = section(document, path[:-1])
        inner.pop(path[-1], None)
        expected = outcome(read, tmp_path / "file.yaml", json.dumps(document))
        inner[path[-1]] = "EMPTY"
        assert outcome(read, tmp_path / "file.yaml", json.dumps(document).replace('"EMPTY"', empty)) == expected, path


def test_null_turns_a_rule_of_the_gate_off(tmp_path):
    (tmp_path / "file.yaml").write_text(json.dumps({"gate": {name: None for _, name in TURNED_OFF}}))
    gate = read_platform(tmp_path / "file.yaml").gate
    assert [name for _, name in TURNED_OFF if getattr(gate, name)] == []


@pytest.mark.parametrize("text", ["gate: {max_perplexty: }", "cluster: {build: {env: {A: }}}"])
def test_a_misspelt_key_and_an_entry_of_a_map_have_no_default(tmp_path, text):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(RefusedError):
        read_platform(tmp_path / "file.yaml")
