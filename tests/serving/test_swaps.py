"""One server that serves several models in turn. The reference is a server that was started for each model."""

import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import requests

from quantize.build import build
from submission.assignment import STATE_PATH, EngineState
from targets.processes import is_alive
from tests.quantize.lora import CAUSAL, train
from tests.serving.engines import TOKEN, assign, run_engine, unmerged
from tests.serving.predictors import REAL_VLLM, RunningPredictor, stand_in_python
from tests.serving.test_shared_engine import call, expected_logprobs
from tests.support.checkpoints import edited_json, fine_tune, tiny_checkpoint
from tests.support.minio import wait_until
from tests.support.reference import IDS

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

LOGPROBS = {"kind": "logprobs", "ids": IDS, "top": None}


@dataclass
class Server:
    process: RunningPredictor
    cache: Path

    @property
    def state(self):
        assert self.process.process.poll() is None, self.process.log
        return EngineState.model_validate_json(self.process.get(STATE_PATH).content)

    def assign(self, model, engine="next", **fields):
        given = json.loads(assign(self.cache, model, engine=engine, **fields).read_text())["id"]
        wait_until(lambda: self.state.assignment == given, 600)
        return self.state

    def logprobs(self, **options):
        status, result = call(self.process, LOGPROBS, **options)
        assert status == 200, result
        return result

    def children(self):
        return {child.pid for child in psutil.Process(self.process.process.pid).children()}


@contextmanager
def started(model, folder, python, arguments=(), **config):
    serving = {"engine": "vllm", "vllm": {"python": python, "arguments": arguments}} if python else {}
    environment = {"SLIPWAY_CACHE": str(folder / "user-cache")}
    with run_engine(
        model, cache=folder / "cache", environment=environment, context=256, serving=serving, **config
    ) as engine:
        yield Server(engine, folder / "cache")


def built(source, profile="none"):
    build(str(source), str(artifact := source.with_name(f"{source.name}-{profile}")), profile)
    return artifact


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A base, and a fine-tune of it that was saved by other tools."""
    folder = tmp_path_factory.mktemp("swaps")
    base = tiny_checkpoint(folder / "base", dtype="float32", hidden_size=128, tie_word_embeddings=False)
    with edited_json(fine_tune(base, folder / "tuned") / "config.json") as config:
        config.update(_name_or_path="/home/ann/run-7", transformers_version="4.44.0", use_cache=False, pad_token_id=3)
    return base, folder / "tuned"


def reference(source):
    return pytest.approx(expected_logprobs(CAUSAL.from_pretrained(source)).tolist(), abs=2e-3)


@pytest.fixture(params=["embedded", "stand-in", pytest.param("vllm", marks=pytest.mark.vllm)])
def python(request, tmp_path):
    return {"embedded": None, "stand-in": stand_in_python(tmp_path), "vllm": REAL_VLLM}[request.param]


def test_a_spare_serves_the_next_model_and_keeps_nothing_of_the_last(sources, python, tmp_path):
    base, tuned = sources
    train(tmp_path / "lora", base)
    adapter, name = (unmerged(tmp_path / "lora") / "adapter_model.safetensors").read_bytes(), "a" * 24
    with started(built(base), tmp_path, python) as server:
        assert server.logprobs() == reference(base) and server.logprobs(adapter=name, file=adapter)
        children = server.children()
        assert server.assign(built(base), engine=None).engine is None
        assert server.process.get("/ready").ok and call(server.process, LOGPROBS)[0] == 503
        assert not list(server.cache.rglob("adapter_model.safetensors"))

        state = server.assign(built(tuned), token="another token")
        assert (state.engine, state.start) == ("next", "swapped" if python else "spare"), server.process.log
        assert server.children() == children
        assert server.logprobs(token="another token") == reference(tuned)
        assert call(server.process, LOGPROBS)[0] == 401
        assert call(server.process, LOGPROBS, adapter=name, token="another token")[0] == 409
        assert [server.process.get(f"/ready?engine={each}").status_code for each in ("next", "engine")] == [200, 503]


@pytest.mark.parametrize("change", ["config", "tokenizer"])
def test_another_shape_gets_a_new_vllm(sources, tmp_path, change):
    other = Path(shutil.copytree(sources[1], tmp_path / "other"))
    if change == "config":
        with edited_json(other / "config.json") as config:
            config["rms_norm_eps"] = 0.01
    else:
        with edited_json(other / "tokenizer.json") as tokenizer:
            vocabulary = tokenizer["model"]["vocab"]
            vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    with started(built(sources[0]), tmp_path, stand_in_python(tmp_path)) as server:
        children = server.children()
        assert server.assign(built(other)).start == "spare" and not children & server.children()
        assert f"cannot be swapped in: its {change}" in server.process.log
        assert server.logprobs() == reference(other)


@pytest.mark.vllm
@pytest.mark.parametrize(("profile", "tied"), [("none", True), ("w8a8", False)], ids=["stale head", "damaged scales"])
def test_the_rehearsal_catches_what_vllms_cpu_kernels_get_wrong_in_a_swap(tmp_path, profile, tied):
    """Its kernel for a tied head keeps the old embeddings, and its int8 kernel keeps a pointer to freed scales."""
    base = tiny_checkpoint(tmp_path / "base", dtype="float32", hidden_size=128, tie_word_embeddings=tied)
    tuned, no_adapters = built(fine_tune(base, tmp_path / "tuned"), profile), {"max_adapter_rank": 0}
    with started(built(base, profile), tmp_path, REAL_VLLM, sharing=no_adapters) as server:
        assert server.assign(tuned).start == "spare"
        assert "its weights cannot be swapped" in server.process.log
        exact = expected_logprobs(CAUSAL.from_pretrained(tmp_path / "tuned")).tolist()
        assert server.logprobs() == pytest.approx(exact, abs=2e-3 if profile == "none" else 0.2)


@pytest.mark.vllm
def test_only_the_engine_may_swap_vllms_weights(sources, tmp_path):
    with started(built(sources[0]), tmp_path, REAL_VLLM) as server:
        url = "http://127.0.0.1:" + server.process.log.partition("--port ")[2].split()[0]
        paths = ("/slipway/swap", "/slipway/mirror", "/collective_rpc")
        assert [requests.post(url + path, timeout=60).status_code for path in paths] == [401, 401, 404]


def test_a_spare_whose_model_is_gone_still_takes_the_next(sources, tmp_path):
    with started(tmp_path / "gone", tmp_path, stand_in_python(tmp_path), engine=None) as server:
        assert "waits without a warm engine" in server.process.log
        assert server.assign(built(sources[1])).start == "cold"
        assert server.logprobs() == reference(sources[1])


def test_a_spare_ends_by_itself_and_removes_its_folder(sources, tmp_path):
    with started(built(sources[0]), tmp_path, stand_in_python(tmp_path)) as server:
        children = psutil.Process(server.process.process.pid).children(recursive=True)
        assign(server.cache, "unused", engine=None, expires=1)
        assert server.process.process.wait(120) == 0 and not server.cache.exists()
        assert wait_until(lambda: not any(map(is_alive, children)))


def test_a_second_model_of_the_config_compiles_nothing_and_a_damaged_archive_costs_a_compile(sources, tmp_path):
    def start(model, *options):
        with started(built(model), tmp_path, stand_in_python(tmp_path, *options)) as server:
            assert server.logprobs() == reference(model)
            if server.state.compiled:
                sent = requests.get(
                    f"{server.process.url}/compiled", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60
                )
                assert sent.content == (tmp_path / "user-cache/compiled" / server.state.compiled).read_bytes()
            return server.state.start, "compile" in [phase.name for phase in server.state.phases]

    assert [start(model) for model in sources] == [("cold", True), ("cached", False)]
    (archive,) = (tmp_path / "user-cache/compiled").iterdir()
    archive.write_bytes(archive.read_bytes()[:-1])
    assert start(sources[1]) == ("cold", True)
    assert start(sources[1], "--fails-with-cache") == ("cold", True)


@pytest.mark.vllm
def test_real_vllm_finds_what_it_compiled_for_another_model_in_another_folder(sources, tmp_path):
    """The CPU build compiles only if it is told to. It cannot load its own graph, but says that it has found it."""
    logs = []
    for number, source in enumerate(sources):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "user-cache").symlink_to(tmp_path)
        with started(
            built(source), folder, REAL_VLLM, ["--no-enforce-eager"], sharing={"max_adapter_rank": 0}
        ) as server:
            assert server.logprobs() == reference(source)
            logs.append(server.process.log)
    found = re.compile("Directly load AOT compilation|Compiling model again due to a load failure")
    assert [bool(found.search(log)) for log in logs] == [False, True]


def test_a_recurrent_model_gets_as_many_sequences_as_vllm_has_room_for(sources, tmp_path):
    with started(built(sources[0]), tmp_path, stand_in_python(tmp_path, "--state-blocks", "37")) as server:
        assert "--max-num-seqs 37 " in server.process.log and server.logprobs() == reference(sources[0])
