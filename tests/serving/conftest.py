import asyncio
from functools import cache

import pytest

from quantize.build import build
from tests.support.checkpoints import tiny_checkpoint, tiny_classifier

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    """Makes the artifact of a tiny model, once for each set of arguments."""
    made = {}

    def make(architecture="llama", profile="w8a16", role="model", **config):
        key = repr((architecture, profile, role, config))
        if key not in made:
            folder = tmp_path_factory.mktemp("artifact")
            source = (tiny_checkpoint if role == "model" else tiny_classifier)(
                folder / "source", architecture, **config
            )
            build(str(source), str(folder / "built"), profile, role=role)
            made[key] = folder / "built"
        return made[key]

    return make


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    """Makes the artifact of the real model, once for each profile."""

    @cache
    def make(profile="w8a16"):
        folder = tmp_path_factory.mktemp("smollm2")
        build(SMOLLM2, str(folder), profile)
        return folder

    return make


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine, always on the same event loop."""
    with asyncio.Runner() as runner:
        yield runner.run
