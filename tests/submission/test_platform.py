import pytest
from pydantic import ValidationError

from submission.platform import DefaultReward

URL = "https://huggingface.co/acme/reward/tree/v2"


def test_the_default_reward_takes_its_revision_from_its_url():
    assert DefaultReward(repo=URL) == DefaultReward(repo="acme/reward", revision="v2")
    with pytest.raises(ValidationError, match="keep one"):
        DefaultReward(repo=URL, revision="v3")
