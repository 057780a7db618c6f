"""The gate's defaults, against the real predictor and the real 135M: whole, and with its weights shuffled."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checks.stress import Endpoint, run_gate
from quantize.build import build
from submission.platform import Platform
from submission.spec import GenerationParams
from tests.serving.rig import started

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = GenerationParams(best_of=2, max_input_tokens=160, max_output_tokens=12, seed=1, stopping_words=("<|im_end|>",))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    build(MODEL, str(folder), "none")
    return folder


def verdict_of(source, folder, profile):
    build(str(source), str(folder), profile)
    config = {"name": "model", "model_name": "model", "revision": "r1", "generation_params": PARAMS.model_dump()}
    with started("--model", folder, **config) as predictor:
        predictor.wait_until_ready()
        return run_gate(Endpoint(f"{predictor.url}/v1/models/model:predict", "r1"), Platform().gate, PARAMS)


def test_the_coarsest_profile_passes_with_room_to_spare(source, tmp_path):
    verdict = verdict_of(source, tmp_path, "w4a16")
    [attempt] = verdict.attempts
    assert verdict.passed, verdict.text
    assert attempt.perplexity < verdict.max_perplexity / 5
    assert [result.prompt_tokens > 150 for result in attempt.results[:2]] == [False, True]
    assert min(verdict.time_split["prefill"], verdict.time_split["decode"]) > 0


def test_one_shuffled_layer_fails(source, tmp_path):
    broken = shutil.copytree(source, tmp_path / "broken")
    shuffler = torch.Generator().manual_seed(0)
    for shard in broken.glob("*.safetensors"):
        tensors = load_file(source / shard.name)
        for name, weight in tensors.items():
            if ".layers.0." in name and weight.ndim == 2:
                tensors[name] = weight[torch.randperm(len(weight), generator=shuffler)]
        save_file(tensors, shard, {"format": "pt"})
    verdict = verdict_of(broken, tmp_path / "artifact", "w8a16")
    assert not verdict.passed
    assert "Broken model: its perplexity" in verdict.text, verdict.text
