"""Shared engines for tests, and predictors that call them, started as users start them."""

import json
import secrets
from contextlib import contextmanager, suppress

import requests

from quantize.build import build
from storage.folder_store import FolderStore
from submission.assignment import ASSIGNMENT_FILE, Assignment
from submission.settings.engines import ENGINE_CONFIG_VARIABLE, ENGINE_TOKEN_VARIABLE
from tests.serving.predictors import run_predictor
from tests.support.minio import wait_until

TOKEN = "the engine's token"


def assign(cache, model, reward=None, engine="engine", **fields):
    """Writes the assignment of the server that has this cache, and returns its path."""
    assignment = Assignment(
        id=secrets.token_hex(6),
        model=str(model),
        reward=reward and str(reward),
        engine=engine,
        token=TOKEN * bool(engine),
    )
    FolderStore(cache).put(ASSIGNMENT_FILE, assignment.model_copy(update=fields).model_dump_json().encode())
    return cache / ASSIGNMENT_FILE


@contextmanager
def run_engine(model, reward=None, *, cache, environment=None, engine="engine", **config):
    environment = {ENGINE_CONFIG_VARIABLE: json.dumps(config), **(environment or {})}
    assignment = assign(cache, model, reward, engine)
    with run_predictor("--as-engine", assignment, "--cache", cache, environment=environment) as engine:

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
