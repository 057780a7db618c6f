"""Every family's classifier is refused by preflight, or scores each candidate as transformers scores it alone."""

import pytest
import torch
import transformers

from checks.preflight.model_facts import read_model_facts
from quantize.build import build
from serving.engines.reward import RewardModel
from storage.source import open_source
from submission.errors import RefusedError
from submission.prompts.tagged_text import TaggedText
from tests.support.checkpoints import VOCABULARY, edited_json
from tests.support.classifiers import FAMILIES, tiny_reward_model

pytestmark = pytest.mark.heavy

TEXTS = ["tell me a story about it", "the river and the forest and the city " * 6, "good night <|endoftext|> my friend"]
REFUSED = {"canine": "no embeddings of tokens", "perceiver": "no embeddings of tokens"}
# transformers makes it only with detectron2, and it needs an image.
UNMADE = {"layoutlmv2"}
# A nested config, a model that mixes its padding into the text, and one that is read at the end-of-text token.
QUICK = {"gemma3", "qwen3_5", "fnet", "bart"}


def facts_of(source):
    return read_model_facts(open_source(str(source), "main", None), "none", "reward")


def assert_scored_as_alone(source, artifact):
    build(str(source), str(artifact), "none", role="reward")
    ours, theirs = RewardModel(artifact, 1), transformers.AutoModelForSequenceClassification.from_pretrained(source)
    rows = [ours.tokenizer.encode(TaggedText.trusted(text)).ids for text in TEXTS]
    assert rows == transformers.PreTrainedTokenizerFast.from_pretrained(source)(TEXTS).input_ids
    with torch.no_grad():
        alone = [
            theirs(input_ids=ids, attention_mask=torch.ones_like(ids)) for ids in (torch.tensor([r]) for r in rows)
        ]
    assert ours.score(rows) == pytest.approx([each.logits[0, 0].item() for each in alone], abs=1e-4)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES if name not in UNMADE],
)
def test_a_family_is_scored_as_transformers_scores_each_text_alone(family, tmp_path):
    source = tiny_reward_model(tmp_path / "source", family)
    if family in REFUSED:
        with pytest.raises(RefusedError, match=REFUSED[family]):
            facts_of(source)
        return
    facts = facts_of(source)
    assert (facts.vocabulary, facts.notes) == (VOCABULARY, ()) and facts.hidden_size
    assert_scored_as_alone(source, tmp_path / "artifact")


@pytest.mark.parametrize("family", ["gemma3", "llama"])
@pytest.mark.parametrize("pad", [None, 2, -1])
def test_the_pad_token_may_be_absent_or_the_end_of_the_text(family, pad, tmp_path):
    source = tiny_reward_model(tmp_path / "source", family, pad)
    if family == "gemma3":
        with edited_json(source / "config.json") as config:
            config["pad_token_id"] = 0
    assert_scored_as_alone(source, tmp_path / "artifact")


def test_a_long_candidate_does_not_change_the_positions_of_a_short_one(tmp_path):
    source = tiny_reward_model(tmp_path / "source", "phi3")
    with edited_json(source / "config.json") as config:
        config["original_max_position_embeddings"] = 24
        config["rope_parameters"] |= {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [9.0] * 16}
    assert_scored_as_alone(source, tmp_path / "artifact")


def test_a_family_that_is_read_at_the_end_of_text_token_needs_a_tokenizer_that_adds_it(tmp_path):
    with pytest.raises(RefusedError, match=r"scores a text at its end-of-text token \(id 2\)"):
        facts_of(tiny_reward_model(tmp_path, "bart", closes=False))
