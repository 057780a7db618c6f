"""A reward model that is a LoRA, or that OpenRLHF saved, gives the scores that it was trained to."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from quantize.adapters.source import open_model
from quantize.checkpoint import read_config
from serving.engines.reward import RewardModel
from submission.errors import RefusedError
from tests.quantize.lora import logits, merged, read_merged, train
from tests.quantize.test_families import wrapper
from tests.support.checkpoints import VOCABULARY, edited_json, edited_tensors, save_tokenizer, tiny_classifier
from tests.support.families import tiny_family
from tests.support.reference import IDS

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

CLASSIFIER = transformers.AutoModelForSequenceClassification


def reward_lora(folder, base, labels=1, **options):
    return train(
        folder,
        base,
        loader=CLASSIFIER,
        loading={"num_labels": labels, "dtype": torch.float32},
        **{"task_type": "SEQ_CLS"} | options,
    )


def assert_scores_as(folder, trained):
    """Compares the scores in transformers, and in the predictor, where texts of different lengths share a batch."""
    np.testing.assert_allclose(logits(merged(folder, CLASSIFIER, "reward")), logits(trained), atol=1e-3)
    rows = [IDS[:9], IDS[:30]]
    outputs = [torch.from_numpy(logits(trained, row)) for row in rows]
    expected = [float(each[0] if len(each) == 1 else each.softmax(0)[1]) for each in outputs]
    model = RewardModel(folder.with_name(f"{folder.name}-artifact"), threads=1)
    np.testing.assert_allclose(model.score(rows), expected, atol=1e-3)


def encoder_base(folder, family, loader=transformers.AutoModelForMaskedLM):
    config = transformers.AutoConfig.from_pretrained(tiny_classifier(folder, family, labels=2))
    loader.from_config(config).save_pretrained(folder)
    return save_tokenizer(folder)


@pytest.mark.parametrize(
    ("family", "settings", "labels", "options"),
    [
        ("llama", {}, 1, {}),
        ("llama", {"tie_word_embeddings": True, "pad_token_id": None}, 2, {"target_modules": ["embed_tokens"]}),
        ("gpt2", {}, 1, {"rows": VOCABULARY + 1, "trainable_token_indices": [VOCABULARY]}),
    ],
)
def test_on_a_causal_base(tmp_path, pristine, family, settings, labels, options):
    base, folder = pristine(family, dtype="float32", **settings), tmp_path / "reward"
    assert_scores_as(folder, reward_lora(folder, base, labels, **options))
    assert not read_merged(folder, "reward").notes
    assert read_config(open_model(str(folder), "main", None, role="reward"), "reward").labels == labels


@pytest.mark.parametrize(
    ("family", "loader", "options"),
    [
        ("bert", transformers.AutoModel, {}),
        ("bert", transformers.AutoModelForMaskedLM, {"modules_to_save": ["pooler"]}),
        ("roberta", transformers.AutoModelForMaskedLM, {}),
        ("xlm-roberta", transformers.AutoModel, {}),
        ("electra", transformers.AutoModelForPreTraining, {}),
        ("distilbert", transformers.AutoModelForMaskedLM, {}),
        ("deberta-v2", transformers.AutoModel, {"modules_to_save": ["pooler"]}),
        ("modernbert", transformers.AutoModelForMaskedLM, {}),
    ],
)
def test_on_a_pretrained_encoder(tmp_path, family, loader, options):
    base, folder = encoder_base(tmp_path / "base", family, loader), tmp_path / "reward"
    assert_scores_as(folder, reward_lora(folder, base, **options))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_neox", "olmo2", "gemma3", "qwen3_5"])
def test_on_a_base_that_transformers_describes(tmp_path, family):
    base, folder = tmp_path / "base", tmp_path / "reward"
    wrapper(base, family) if family in ("gemma3", "qwen3_5") else tiny_family(base, family)
    trained = reward_lora(folder, base)
    ours = logits(merged(folder, CLASSIFIER, "reward"))
    np.testing.assert_allclose(ours, logits(trained), atol=0.05)


@pytest.mark.parametrize("task", ["SEQ_CLS", None], ids=["its own head", "the head of its base"])
def test_on_a_reward_model(tmp_path, task):
    base, folder = tiny_classifier(tmp_path / "base", "llama"), tmp_path / "reward"
    assert_scores_as(folder, reward_lora(folder, base, task_type=task, target_modules=["q_proj", "score"]))


@pytest.mark.parametrize(
    ("options", "role", "message"),
    [
        ({"task_type": None}, "reward", "has no classifier head .* task_type SEQ_CLS"),
        ({"labels": 3}, "reward", r"score.weight with the shape \[3, 64\]"),
        ({}, "model", "was trained as a classifier .* reward_repo"),
    ],
)
def test_what_gives_no_score_is_refused(tmp_path, pristine, options, role, message):
    reward_lora(folder := tmp_path / "reward", pristine("llama"), **options)
    with pytest.raises(RefusedError, match=message):
        read_merged(folder, role)


def test_a_pooler_that_was_never_saved_is_refused(tmp_path):
    reward_lora(folder := tmp_path / "reward", encoder_base(tmp_path / "base", "bert"), target_modules=["query"])
    with pytest.raises(RefusedError, match=r"lacks bert\.pooler\.dense\.weight, and so does its base"):
        read_merged(folder, "reward")


@pytest.mark.parametrize(
    ("head", "named", "prefix"),
    [
        ("score", "RewardModel", True),
        ("value_head", "LLMForSequenceRegression", False),
        ("value_head", "LlamaForSequenceClassification", True),
    ],
)
def test_a_whole_model_with_openrlhfs_head(tmp_path, head, named, prefix):
    """OpenRLHF keeps the base's two default labels, and reads the last token even if that is the pad token."""
    original = tiny_classifier(tmp_path / "original", "llama", pad_token_id=None)
    with edited_tensors(folder := shutil.copytree(original, tmp_path / "reward")) as tensors:
        tensors[f"{head}.weight"] = tensors.pop("score.weight")
    with edited_json(folder / "config.json") as config:
        del config["id2label"], config["label2id"]
        config |= {"architectures": [named], "pad_token_id": IDS[8]} | ({"value_head_prefix": head} if prefix else {})
    assert_scores_as(folder, CLASSIFIER.from_pretrained(original))
    assert "OpenRLHF" in read_merged(folder, "reward").notes[0]
