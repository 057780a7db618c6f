"""A shared engine and its predictors, as real processes. The references are PEFT and the single-process predictor."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import requests
import safetensors.numpy
import torch

from quantize.architectures.families import UNMERGED_LORA
from quantize.build import build
from serving.engine_api import CALL_PATH, DESCRIPTION_PATH, STATUS_PATH
from serving.engines.lora import linear_shapes
from serving.engines.vllm.arguments import adapter_arguments
from submission.settings.engines import EngineSettings
from tests.quantize.lora import CAUSAL, WEIGHTS, train
from tests.serving.engines import TOKEN, joining, run_engine, unmerged
from tests.serving.predictors import REAL_VLLM, run_predictor
from tests.support.checkpoints import tiny_checkpoint
from tests.support.minio import wait_until
from tests.support.reference import IDS
from tests.support.slipway import CONVERSATION

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

PARAMS = {"best_of": 3, "max_input_tokens": 128, "max_output_tokens": 8, "seed": 1}
ON_VLLM = {"engine": "vllm", "vllm": {"python": REAL_VLLM}}
LIMITS = {"max_adapters": 2, "max_adapter_rank": 16, "adapter_memory_mib": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory, artifact):
    folder = tmp_path_factory.mktemp("models")
    base = tiny_checkpoint(folder / "base", dtype="float32", hidden_size=128)  # vLLM on a CPU needs heads of 32
    build(str(base), str(folder / "built"), "none")
    references = {"plain": CAUSAL.from_pretrained(base)}
    options = {"a": {}, "b": {"r": 16, "target_modules": ["q_proj", "v_proj"], "lora_alpha": 32}, "c": {"r": 2}}
    references |= {name: train(folder / name, base, **each) for name, each in options.items()}
    adapters = {name: unmerged(folder / name) for name in options}
    return SimpleNamespace(
        base=folder / "built", reward=artifact(role="reward"), adapters=adapters, references=references
    )


@pytest.fixture(scope="module", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def shared(request, models, tmp_path_factory):
    """An engine with room for two adapters, and predictors of its base and of three LoRAs."""
    serving, cache = ON_VLLM if request.param == "vllm" else {}, tmp_path_factory.mktemp("cache")
    with ExitStack() as running:
        options = {"context": 512, "sharing": LIMITS, "serving": serving}
        engine = running.enter_context(run_engine(models.base, models.reward, cache=cache, **options))
        predictors = {}
        for name in models.references:
            started = joining(engine, name, models.adapters.get(name), generation_params=PARAMS, serving=serving)
            predictors[name] = running.enter_context(started).wait_until_ready()
        yield SimpleNamespace(engine=engine, kind=request.param, **predictors)


def prompt_logprobs(predictor):
    body = {"prompt": IDS, "max_tokens": 0, "echo": True, "logprobs": 0, "best_of": 1}
    reply = requests.post(f"{predictor.url}/v1/completions", json=body, timeout=300)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]


@torch.no_grad()
def expected_logprobs(model):
    ids = torch.tensor([IDS])
    return model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()


def call(engine, work, adapter=None, file=b"", token=TOKEN):
    line = json.dumps({"caller": "by hand", "adapter": adapter, "work": work}).encode()
    headers = {"Authorization": f"Bearer {token}"}
    reply = requests.post(engine.url + CALL_PATH, data=line + b"\n" + file, headers=headers, timeout=120)
    outcome = reply.json()
    return outcome.get("status", reply.status_code), outcome.get("error") or outcome["result"]


@pytest.mark.parametrize("family", UNMERGED_LORA)
def test_vllm_is_told_to_adapt_every_layer_that_a_lora_may_change(family):
    modules = {name.rpartition(".")[2] for name in linear_shapes({"model_type": family, "num_hidden_layers": 1})}
    assert modules and modules <= set(adapter_arguments(EngineSettings())) - {"lm_head"}


def test_each_predictor_answers_as_its_own_model_though_adapters_are_evicted(shared, models):
    expected = {name: expected_logprobs(model) for name, model in models.references.items()}
    assert all(np.abs(expected[name] - expected["plain"]).max() > 0.1 for name in models.adapters)

    def ask(name):
        np.testing.assert_allclose(prompt_logprobs(getattr(shared, name)), expected[name], atol=5e-3, err_msg=name)

    for name in [*expected] * 2:
        ask(name)
    with ThreadPoolExecutor(9) as pool:
        list(pool.map(ask, ["a", "plain", "b"] * 6))
    assert shared.engine.metric("slipway_engine_adapters") == 2 and "Dropped the adapter" in shared.engine.log


@torch.no_grad()
def test_a_greedy_reply_is_pefts_after_another_adapter_has_seen_the_prompt(shared, models):
    for name in ("a", "b", "plain", "a"):
        body = {"prompt": IDS, "temperature": 0, "ignore_eos": True, "logprobs": 0, "stop": []}
        choice = requests.post(f"{getattr(shared, name).url}/v1/completions", json=body, timeout=300).json()["choices"][
            0
        ]
        ids, expected = list(IDS), []
        for _ in choice["logprobs"]["token_logprobs"]:
            value, token = models.references[name](input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(0)
            ids, expected = [*ids, int(token)], [*expected, float(value)]
        assert len(expected) == PARAMS["max_output_tokens"]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=5e-3, err_msg=name)


def test_no_submission_is_served_from_anothers_prefix_cache(shared):
    def cached_tokens(predictor):
        before = predictor.metric('slipway_tokens_total{kind="cached"}')
        assert predictor.predict("a private story that no other test tells, " * 12, best_of=1).ok
        return predictor.metric('slipway_tokens_total{kind="cached"}') - before

    params = PARAMS | {"max_input_tokens": 400}
    with (
        joining(shared.engine, "one", generation_params=params) as one,
        joining(shared.engine, "two", generation_params=params) as two,
    ):
        first, again, other = (cached_tokens(each.wait_until_ready()) for each in (one, one, two))
    assert (first, other) == (0, 0) and again > 0


def test_it_answers_as_the_single_process_does(shared, models):
    if shared.kind == "vllm":
        pytest.skip("vLLM's sampler has a random stream of its own")

    def answers(predictor):
        streamed = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "best_of": 1}
        lines = requests.post(f"{predictor.url}/v1/chat/completions", json=streamed, timeout=120).text.split("\n\n")
        scored = {"text": "A text to score.", "top_logprobs": 3, "as_saved": True}
        return (
            predictor.predict(CONVERSATION, "raw text", candidates=True).json(),
            [json.loads(line.removeprefix("data: "))["choices"] for line in lines if line.startswith("data: {")],
            requests.post(f"{predictor.url}/v1/models/model:score", json=scored, timeout=120).json(),
        )

    with run_predictor("--model", models.base, "--reward", models.reward, generation_params=PARAMS) as single:
        expected = answers(single.wait_until_ready())
    assert answers(shared.plain) == expected and len(expected[1]) > 2 and expected[0]["predictions"][0]["reward_input"]


def test_a_predictor_loads_no_numerical_library(shared):
    libraries = " ".join(each.path for each in psutil.Process(shared.a.process.pid).memory_maps())
    assert "tokenizers" in libraries and "torch" not in libraries and "numpy" not in libraries


def test_only_predictors_with_the_token_get_in(shared):
    for path in (DESCRIPTION_PATH, STATUS_PATH, "/v1/completions", "/v1/load_lora_adapter"):
        assert shared.engine.get(path).status_code == 401
    assert call(shared.engine, {"kind": "logprobs", "ids": [1, 2], "top": None}, token="another")[0] == 401
    with joining(shared.engine, "stranger", token="another") as stranger:
        assert stranger.failure() == (1, "The engine does not accept this predictor's token.")


def bad_adapters(good):
    tensors = safetensors.numpy.load(good)
    a = next(name for name in tensors if "lora_A" in name)
    b = a.replace("lora_A", "lora_B")
    rows, columns = tensors[b].shape[0], tensors[a].shape[1]

    def pair(rank, rows=rows, value=0.0):
        return {a: np.full((rank, columns), value, np.float32), b: np.zeros((rows, rank), np.float32)}

    yield good[:-1], "not a safetensors file"
    yield bytes(2**20 + 1), "at most 1,048,576"
    for changed, cause in (
        (pair(32), "one rank, from 1 to 16"),
        (tensors | pair(3), "one rank"),
        (pair(4, rows + 16), "no linear layer"),
        (pair(4, value=np.inf), "NaN or infinity"),
        ({a: tensors[a]}, "no pair"),
        ({name.replace("layers.", "layers.9"): tensor for name, tensor in pair(4).items()}, "no linear layer"),
        (pair(4) | {"lm_head.weight": tensors[a]}, "not a LoRA matrix"),
    ):
        yield safetensors.numpy.save(changed), cause


def test_a_bad_adapter_or_call_fails_alone(shared, models):
    work, before = {"kind": "logprobs", "ids": IDS, "top": None}, prompt_logprobs(shared.a)
    for file, cause in bad_adapters((models.adapters["a"] / WEIGHTS).read_bytes()):
        status, text = call(shared.engine, work, "0" * 24, file)
        assert status == 400 and cause in text
    assert call(shared.engine, work, "0" * 24)[0] == 409
    for bad in ({"ids": [1, 10**6]}, {"ids": [1, -1]}, {"ids": [1] * 513}, {"ids": []}, {"kind": "other"}):
        assert call(shared.engine, work | bad)[0] == 400
    assert call(shared.engine, {"kind": "reward", "rows": [[10**6]]})[0] == 400
    assert call(shared.engine, work, "../outside")[0] == 400
    np.testing.assert_allclose(prompt_logprobs(shared.a), before, atol=1e-4)


def test_an_adapter_that_overflows_spoils_no_other_answer(shared, models):
    tensors = safetensors.numpy.load((models.adapters["a"] / WEIGHTS).read_bytes())
    huge = safetensors.numpy.save({name: np.full_like(tensor, 1e30) for name, tensor in tensors.items()})
    largest = safetensors.numpy.save({name: 63.9 * each / np.linalg.norm(each) for name, each in tensors.items()})
    params = {"temperature": 1, "best_of": 4, "max_output_tokens": 8}
    work = {"kind": "generate", "prompt": IDS, "params": params, "ignore_eos": True, "stop_token_ids": []}
    work |= {"reasoning": None, "streams": False, "top_logprobs": None}
    before = prompt_logprobs(shared.plain)
    assert "large enough to overflow" in call(shared.engine, work, "1" * 24, huge)[1]
    assert call(shared.engine, work, "2" * 24, largest)[0] == 200
    np.testing.assert_allclose(prompt_logprobs(shared.plain), before, atol=1e-4)
    assert shared.b.predict(CONVERSATION).ok


def test_only_the_flooder_is_turned_away(shared):
    slow = {"best_of": 8, "max_input_tokens": 64, "max_output_tokens": 200, "min_tokens": 200, "stopping_words": []}
    with joining(shared.engine, "flooder", generation_params=slow, serving={"max_queue": 1}) as flooder:
        flooder.wait_until_ready()
        with ThreadPoolExecutor(40) as pool:
            flood = [pool.submit(flooder.predict, "once") for _ in range(40)]
            statuses = [shared.a.predict(CONVERSATION).status_code for _ in range(5)]
    assert statuses == [200] * 5 and {each.result().status_code for each in flood} == {200, 429}


def test_a_restarted_engine_gets_the_adapter_again_and_the_predictor_outlives_it(models, tmp_path):
    address = tmp_path / "address.json"
    with joining(address, "a", models.adapters["a"], generation_params=PARAMS) as predictor:
        for _ in range(2):
            with run_engine(models.base, cache=tmp_path, context=512) as engine:
                address.write_text(json.dumps({"url": engine.url, "token": TOKEN}))
                found = prompt_logprobs(predictor.wait_until_ready())
                np.testing.assert_allclose(found, expected_logprobs(models.references["a"]), atol=5e-3)
                engine.process.send_signal(signal.SIGTERM)
                assert engine.process.wait(60) == 0
            wait_until(lambda: predictor.get("/v1/models/model").status_code == 503)
            assert predictor.get("/healthz").ok and predictor.predict("a").status_code == 503


def test_an_adapter_alone_is_no_model(models):
    with run_predictor("--model", models.adapters["a"]) as predictor:
        code, text = predictor.failure()
    assert code == 2 and "is a LoRA alone" in text
