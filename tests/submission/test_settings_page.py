import runpy

import pytest

from submission.parsing.validation_messages import section_model
from submission.prompts.prompt import Conversation


@pytest.fixture
def generator(root):
    return runpy.run_path(str(root / "docs" / "generate_settings.py"))


def undescribed(model):
    for name, field in model.model_fields.items():
        if not field.description:
            yield f"{model.__name__}.{name}"
        if (section := section_model(field.annotation)) and section is not Conversation:
            yield from undescribed(section)


def test_the_page_is_current(generator):
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert page.count("<!--generated:") == len(generator["MODELS"])
    assert generator["render"](page) == page, "Run `python docs/generate_settings.py`."


def test_every_setting_has_a_description(generator):
    assert [name for model in generator["MODELS"].values() for name in undescribed(model)] == []
