import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import running_hub
from tests.support.slipway import Slipway


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def hub(tiny):
    """A stand-in Hub that serves the tiny model as acme/tiny."""
    with running_hub() as hub:
        hub.publish("acme/tiny", tiny)
        yield hub
        hub.heal()


@pytest.fixture
def slipway(tmp_path, hub):
    with Slipway(tmp_path, HF_ENDPOINT=hub.url) as slipway:
        yield slipway
