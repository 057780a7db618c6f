"""Shared engines for tests, and predictors that call them, started as users start them."""

import json
from contextlib import contextmanager, suppress

import requests

from quantize.build import build
from submission.settings.engines import ENGINE_CONFIG_VARIABLE, ENGINE_TOKEN_VARIABLE
from tests.serving.predictors import run_predictor
from tests.support.minio import wait_until

TOKEN = "the engine's token"


@contextmanager
def run_engine(model, *arguments, cache, **config):
    environment = {ENGINE_TOKEN_VARIABLE: TOKEN, ENGINE_CONFIG_VARIABLE: json.dumps(config)}
    with run_predictor(
        "--as-engine", "--model", model, "--cache", cache, *arguments, environment=environment
    ) as engine:

        def is_ready():
            assert engine.process.poll() is None, engine.log
            with suppress(requests.ConnectionError):  # it is exiting, and the next call shows its log
                return engine.get("/ready").ok

        wait_until(is_ready, 600, "the engine")
        yield engine


def joining(engine, caller, adapter=None, token=TOKEN, **config):
    """Starts a predictor. `engine` is a running engine, or the file with its address."""
    arguments = ["--engine", getattr(engine, "url", engine), "--caller", caller]
    arguments += ["--adapter", adapter] if adapter else []
    return run_predictor(*arguments, environment={ENGINE_TOKEN_VARIABLE: token}, **config)


def unmerged(adapter):
    build(str(adapter), str(artifact := adapter.with_name(f"{adapter.name}-unmerged")), unmerged=True)
    return artifact
