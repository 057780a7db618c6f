"""Real vLLM on a real GPU, held to transformers and PEFT.

With SLIPWAY_TEST_ON_CPU set, the tests that need no GPU run on the CPU build of `make test-vllm` instead.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from quantize.build import build
from serving.engines.reward import RewardModel
from submission.gpus import nvidia_gpus
from tests.quantize.lora import CAUSAL, train
from tests.serving.conftest import SMOLLM2
from tests.serving.engines import joining, unmerged
from tests.serving.predictors import REAL_VLLM
from tests.serving.test_shared_engine import call
from tests.serving.test_swaps import started
from tests.support.checkpoints import edited_json, fine_tune
from tests.support.slipway import ENGINE, Slipway, ask
from tests.support.traffic import traffic

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1800)]

ON_CPU = bool(os.environ.get("SLIPWAY_TEST_ON_CPU"))
PYTHON = REAL_VLLM if ON_CPU else sys.executable
PROFILES = ["none"] if ON_CPU else ["none", "w8a16", "w8a8", "fp8", "w4a16"]
REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT = " ".join(topics["objects"].split())[:1000]
# The mean difference in a token's log-probability. Rounded activations cost more than bf16 does.
TOLERANCE = {"w8a8": 0.25, "fp8": 0.25}
NO_ADAPTERS = {"max_adapter_rank": 0}

needs_a_gpu = pytest.mark.skipif(ON_CPU, reason="it needs a GPU")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """SmolLM2 with a head of its own and Llama 3's many reserved tokens, a fine-tune of it, and a LoRA."""
    assert ON_CPU or nvidia_gpus(), "nvidia-smi finds no GPU"
    folder = tmp_path_factory.mktemp("models")
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), CAUSAL.from_pretrained(source)
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|reserved_{n}|>" for n in range(256)]})
    model.resize_token_embeddings(len(tokenizer))
    model.lm_head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(model.lm_head.weight.clone()), False
    for each in (tokenizer, model):
        each.save_pretrained(folder / "base")
    with edited_json(fine_tune(folder / "base", folder / "tuned", change=0.02) / "config.json") as config:
        config["_name_or_path"] = "tuned"
    return SimpleNamespace(folder=folder, ids=tokenizer.encode(TEXT))


def built(models, name, profile):
    build(str(models.folder / name), str(artifact := models.folder / f"{name}-{profile}"), profile)
    return artifact


def served(server, ids, **options):
    status, result = call(server.process, {"kind": "logprobs", "ids": ids, "top": None}, **options)
    assert status == 200, result
    return np.array(result)


@torch.no_grad()
def reference(model, ids):
    model = model if isinstance(model, torch.nn.Module) else CAUSAL.from_pretrained(model, dtype=torch.float32)
    return model(input_ids=torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def distance(one, other):
    return np.abs(one - other).mean()


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_agrees_with_transformers_and_a_swap_with_a_new_start(models, tmp_path, profile):
    base, tuned = (built(models, name, profile) for name in ("base", "tuned"))
    with started(base, tmp_path, PYTHON, sharing=NO_ADAPTERS) as server:
        first = served(server, models.ids)
        assert distance(first, reference(base, models.ids)) < TOLERANCE.get(profile, 0.05)
        assert server.assign(tuned).start == "swapped", server.process.log
        swapped = served(server, models.ids)
    with started(tuned, tmp_path, PYTHON, sharing=NO_ADAPTERS) as server:
        assert server.state.start == "cached"
        assert distance(swapped, served(server, models.ids)) < distance(swapped, first) / 10


@pytest.mark.parametrize("profile", PROFILES[:2])
def test_adapters_agree_with_peft_beside_each_other_and_their_base(models, tmp_path, profile):
    base, options = built(models, "base", profile), {"a": {}, "b": {"r": 32, "target_modules": ["q_proj", "v_proj"]}}
    expected = {None: reference(base, models.ids)}
    for name, settings in options.items():
        expected[name] = reference(train(tmp_path / name, models.folder / "base", **settings).float(), models.ids)
    files = {name: (unmerged(tmp_path / name) / "adapter_model.safetensors").read_bytes() for name in options}
    with started(base, tmp_path, PYTHON) as server, ThreadPoolExecutor(3) as pool:
        calls = {name: {"adapter": name * 24, "file": file} for name, file in files.items()} | {None: {}}
        results = {name: pool.submit(served, server, models.ids, **each) for name, each in calls.items()}
        for name, result in results.items():
            others = (distance(result.result(), values) for other, values in expected.items() if other != name)
            assert distance(result.result(), expected[name]) < min(others) / 5, name


def test_no_request_compiles_anything_or_ends_the_engine(models, tmp_path):
    """Whatever is compiled leaves a file in vLLM's caches."""
    params = {"best_of": 16, "max_input_tokens": 200, "max_output_tokens": 8}
    with (
        started(built(models, "base", PROFILES[-1]), tmp_path, PYTHON, sharing=NO_ADAPTERS) as server,
        joining(server.process, "caller", generation_params=params) as predictor,
    ):
        before = set((server.cache / "vllm" / "caches").rglob("*"))
        predictor.wait_until_ready()
        for parameters in (
            {},
            {"best_of": 1, "temperature": 0},
            {"best_of": 4, "top_p": 0.5, "repetition_penalty": 1.2, "seed": 1},
            {"stop": ["<|"], "min_tokens": 1},
            {},
        ):
            assert (reply := predictor.predict(TEXT, **parameters)).ok, reply.text
        assert set((server.cache / "vllm" / "caches").rglob("*")) == before


@needs_a_gpu
def test_the_reward_model_agrees_with_transformers(tmp_path):
    build(REWARD, str(tmp_path), role="reward")
    model, tokenizer = RewardModel(tmp_path), transformers.AutoTokenizer.from_pretrained(REWARD)
    rows = [tokenizer.encode(sentence) for sentence in TEXT.split(". ")]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(REWARD)
    expected = [stock(torch.tensor([row])).logits.softmax(-1)[0, 1].item() for row in rows]
    assert 0 < model.warm_up(16_384, 4096) < 0.25
    assert model.score(rows) == pytest.approx(expected, abs=0.005) and model.product_dtype == torch.float16


def test_two_engines_share_one_gpu_through_an_update_and_leave_nothing(models, tmp_path):
    first_gpu = {} if ON_CPU else {"CUDA_VISIBLE_DEVICES": str(nvidia_gpus()[0].index)}
    with Slipway(tmp_path, **first_gpu) as slipway:
        slipway.platform(**{"serving": {"engine": "vllm", "vllm": {"python": PYTHON}}} if ON_CPU else {})
        fields = {"profile": "none" if ON_CPU else "w8a16", "reward_repo": REWARD}

        def up(model):
            return slipway.json(
                "up", slipway.submission(models.folder / model, "m_v1", {"reward_max_token_input": 64}, **fields)
            )

        first = up("base")
        with traffic(lambda: ask(first["url"])) as answers:
            second = up("tuned")
        assert set(answers) == {first["revision"], second["revision"]}
        (engine,) = slipway.processes(ENGINE)
        assert json.loads(engine.environ()["SLIPWAY_ENGINE"])["serving"]["engine"] == "vllm"
        assert slipway.json("status", "m_v1")["engine_start"]["kind"] == "cached"
        slipway.run("destroy", "m_v1")
        slipway.assert_nothing_left()
