"""Choosing among candidates, with and without a reward model."""

import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.base import Candidate, GenerationResult
from serving.engines.end_tokens import end_tokens
from serving.engines.replies import Reply
from serving.engines.reward import RewardModel
from serving.engines.reward_batcher import RewardBatcher
from serving.engines.time_slicer import TimeSlicer
from serving.errors import BrokenModelError
from serving.predictor.best_of_n import Predictor
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.settings.serving import PredictorConfig
from tests.serving.predictors import loaded_predictor
from tests.serving.vocabularies import byte_level
from tests.support.checkpoints import tiny_classifier

CHAT = Conversation(
    memory="kind", prompt="a park", chat_history=[HistoryMessage(sender="User", message="tell me a story")]
)


class ScriptedEngine:
    """An engine whose candidates are given, with their mean log-probabilities."""

    concurrency = 1

    def __init__(self, candidates):
        self.candidates = [Candidate(Reply(text, 3, True), score) for text, score in candidates]

    async def generate(self, job):
        return GenerationResult(self.candidates, 0, 0.1, 0.2)

    async def prompt_logprobs(self, ids):
        return [candidate.mean_logprob for candidate in self.candidates]


def scripted(candidates, reward=None, **config):
    return Predictor(PredictorConfig(**config), ScriptedEngine(candidates), ModelTokenizer(byte_level()), 512, reward)


def batched(folder):
    return RewardBatcher(RewardModel(folder), 4096, TimeSlicer())


def predict(run, predictor, instance=CHAT):
    return run(predictor.predict([instance], predictor.config.generation_params))[0]


def unbatched_logits(folder, rows):
    """Returns the logits of stock transformers, one row at a time and so with no padding."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    return torch.cat([model(torch.tensor([row])).logits.detach() for row in rows])


@pytest.mark.parametrize(
    ("candidates", "winner"),
    [
        ([("a", -3), ("b", -1), ("c", -2)], "b"),
        ([("", 0), (" \n", 0), ("c", -9)], "c"),
        ([(" ", -2), ("", -1)], ""),
    ],
)
def test_the_likeliest_candidate_wins_and_an_empty_one_only_if_all_are(run, candidates, winner):
    prediction = predict(run, scripted(candidates))
    assert (prediction.best.reply.text, prediction.best.reward_input) == (winner, None)
    assert prediction.usage["completion_tokens"] == 3 * len(candidates)


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize(
    ("architecture", "config"), [("gpt2", {"pad_token_id": None}), ("gpt2", {}), ("bert", {}), ("llama", {})], ids=str
)
def test_a_score_is_the_logit_or_label_ones_probability_whatever_the_padding(artifact, architecture, config, labels):
    folder = artifact(architecture, role="reward", labels=labels, **config)
    rows = [[7, 8, 9, 0], [5], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11], [9, 2]]
    logits = unbatched_logits(folder, rows)
    expected = logits[:, 0] if labels == 1 else logits.softmax(-1)[:, 1]
    assert RewardModel(folder).score(rows) == pytest.approx(expected.tolist(), abs=1e-5)


def test_the_reward_model_chooses_on_its_own_formatters_text_cut_from_the_left(run, artifact):
    folder = artifact("gpt2", role="reward", labels=1, pad_token_id=None)
    model, texts = RewardModel(folder), [" hello", " good night", " hello", " the river", ""]
    batches, score = [], model.score
    model.score = lambda rows: batches.append(rows) or score(rows)
    reward = RewardBatcher(model, 4096, TimeSlicer())
    config = {
        "reward_formatter": {"response_template": "the Bot says"},
        "generation_params": {"reward_max_token_input": 12},
    }
    prediction = predict(run, scripted([(text, 0) for text in texts], reward, **config))

    whole = "Bot's Persona: kind\n####\na park\n<START>\nUser: tell me a story\nthe Bot says"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer.encode(whole + one.reply.text)[-12:] for one in prediction.candidates]
    scores = [one.score for one in prediction.candidates]
    assert scores == pytest.approx(unbatched_logits(folder, rows)[:, 0].tolist(), abs=1e-5)
    assert scores[:4] == sorted(scores[:4], reverse=True)
    assert prediction.candidates[-1].reply.text == ""
    assert prediction.best.reward_input == tokenizer.decode(rows[0])
    assert [len(batch) for batch in batches] == [4]


@pytest.mark.parametrize("asked", [1, 4000])
def test_the_reward_window_is_held_within_what_the_model_takes(run, artifact, asked):
    reward = batched(artifact("bert", role="reward", max_position_embeddings=24))
    predictor = scripted([("🙂", 0), (" hello" * 99, 0)], reward, generation_params={"reward_max_token_input": asked})
    assert all(math.isfinite(one.score) for one in predict(run, predictor, "the story " * 99).candidates)


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "llama"])
def test_where_a_gpu_would_use_16_bits_a_small_reward_model_and_any_head_keep_32(artifact, monkeypatch, architecture):
    folder, rows = artifact(architecture, role="reward", labels=1), [[5, 6, 7], [8, 9], [7, 7, 7, 7]]
    exact = RewardModel(folder).score(rows)
    monkeypatch.setattr("serving.engines.reward.dtype_for", lambda _: torch.bfloat16)
    assert RewardModel(folder).score(rows) == exact
    monkeypatch.setattr("serving.engines.reward.SMALL_REWARD_PARAMETERS", 0)
    large = RewardModel(folder).score(rows)
    assert large != exact and large == pytest.approx(exact, abs=0.1 * max(map(abs, exact)) + 0.02)
    assert torch.tensor(large).bfloat16().tolist() != large


def test_a_reward_model_of_three_labels_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="has 3 labels"):
        RewardModel(tiny_classifier(tmp_path, labels=3))


@pytest.mark.parametrize(("logprobs", "expected"), [([-1, -3], math.e**2), ([-1, math.nan], None), ([-9000, -1], None)])
def test_perplexity_is_null_where_it_is_not_finite(run, logprobs, expected):
    scored = run(scripted([("", value) for value in logprobs]).score_text("hello there!"))
    assert (scored["perplexity"], scored["tokens"]) == (pytest.approx(expected), 3)


def test_a_short_context_cuts_the_prompt_or_is_refused(run, artifact):
    folder = artifact("gpt2", n_positions=64)
    with loaded_predictor(run, folder, generation_params={"max_output_tokens": 24, "stopping_words": []}) as predictor:
        assert predict(run, predictor, "the story " * 200).usage["prompt_tokens"] == 40
    with pytest.raises(RefusedError, match="takes 64 tokens in all"), loaded_predictor(run, folder):
        pass


def edited(folder, copy, edit):
    shutil.copytree(folder, copy)
    for shard in copy.glob("*.safetensors"):
        save_file(edit({name: tensor.clone() for name, tensor in load_file(shard).items()}), shard)
    return copy


@pytest.mark.parametrize("kernels", [True, False])
def test_a_model_that_computes_nan_never_becomes_ready(run, artifact, tmp_path, kernels):
    def spoil(tensors):
        return {
            name: t * math.nan if name == "model.layers.0.input_layernorm.weight" else t for name, t in tensors.items()
        }

    folder = edited(artifact(), tmp_path / "nan", spoil)
    with pytest.raises(BrokenModelError), loaded_predictor(run, folder, serving={"embedded": {"kernels": kernels}}):
        pass


@pytest.mark.parametrize("kernels", [True, False])
def test_a_missing_tensor_is_refused_and_never_made_up(run, artifact, tmp_path, kernels):
    folder = edited(
        artifact(), tmp_path / "gap", lambda tensors: {n: t for n, t in tensors.items() if n != "model.norm.weight"}
    )
    refused = pytest.raises(RefusedError, match=r"has no tensor model\.norm\.weight")
    with refused, loaded_predictor(run, folder, serving={"embedded": {"kernels": kernels}}):
        pass


def test_every_file_that_names_an_end_token_counts(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 1, "vocab_size": 100}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 100]}')
    tokenizer = ModelTokenizer(byte_level(), named_tokens={"eos_token": "<|im_end|>"})
    assert end_tokens(ArtifactCheckpoint(tmp_path), tokenizer) == {1, 3, 7}
