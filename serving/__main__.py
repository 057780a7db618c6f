"""Entry point of `python -m serving`, which runs a predictor, a shared engine, or both in one process."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import sys
import traceback
from contextlib import AsyncExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import platformdirs
from pydantic import BaseModel, ValidationError

from serving.artifacts.cache import cache_folder, verify_adapter
from serving.artifacts.downloads import COMPILED_FOLDER, Download, start_download
from serving.engines.vllm.compile_cache import CompileCache
from storage import cache as user_cache
from storage.manifest import MANIFEST
from submission.errors import RefusedError, SlipwayError, refuse_if_any
from submission.settings.engines import (
    COMPILE_KEY_VARIABLE,
    ENGINE_CONFIG_VARIABLE,
    ENGINE_TOKEN_VARIABLE,
    EngineConfig,
)
from submission.settings.serving import API_KEY_VARIABLE, CONFIG_VARIABLE, FOLLOW_BUILD_VARIABLE, PredictorConfig
from submission.sources import ADAPTER_SAFETENSORS
from submission.usage import USAGE_VARIABLE, UsageSettings

log = logging.getLogger("serving")

Config = TypeVar("Config", bound=BaseModel)

_DEFAULT_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # numpy's BLAS is never used, and its threads spin at import.
    "OPENBLAS_NUM_THREADS": "1",
    # By default torch's threads spin for so long that sharing a core with another process slows them manyfold.
    "GOMP_SPINCOUNT": "3000",
}


def main() -> NoReturn:
    arguments = _parser().parse_args()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _exit(0))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        _run(arguments)
    except SlipwayError as error:
        _exit(error.exit_code, str(error))
    except MemoryError:
        _exit(1, "The model does not fit in this machine's memory. Choose a smaller model or profile.")
    except Exception as error:
        traceback.print_exc()
        _exit(1, f"The model could not be served: {type(error).__name__}: {error}")
    _exit(0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m serving",
        description="Serve a model built by `python -m quantize` over the KServe V1 and OpenAI APIs.",
        epilog=f"Set templates, sampling and limits as JSON in ${CONFIG_VARIABLE}, an API key in ${API_KEY_VARIABLE}.",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="URI_OR_FOLDER", help="the chat model's artifact")
    source.add_argument("--engine", metavar="URL_OR_FILE", help="a shared engine to call, in place of loading a model")
    source.add_argument(
        "--as-engine",
        type=Path,
        metavar="ASSIGNMENT",
        help=f"serve predictors, as set there and in ${ENGINE_CONFIG_VARIABLE}",
    )
    parser.add_argument("--reward", metavar="URI_OR_FOLDER", help="a reward model's artifact, to rank candidates")
    parser.add_argument("--adapter", type=Path, metavar="FOLDER", help="with --engine: an unmerged LoRA's artifact")
    parser.add_argument("--caller", metavar="NAME", help="with --engine: who shares this predictor's queue and cache")
    parser.add_argument("--downloader", action="store_true", help="with --as-engine: another container fills --cache")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="the download folder for s3:// artifacts")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="the port, or 0 for any free one (default: %(default)s)")
    parser.add_argument("--fd", type=int, metavar="N", help="an inherited listening socket; replaces --host and --port")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    if arguments.reward and not arguments.model:
        raise RefusedError("--reward needs --model. A shared engine's assignment names its reward model.")
    if arguments.adapter and not arguments.engine:
        raise RefusedError("--adapter needs --engine. To serve a LoRA by itself, build it merged.")
    server = _engine_server(arguments) if arguments.as_engine else _predictor_server(arguments)
    # asyncio.run would wait at exit for a thread that is still loading.
    asyncio.new_event_loop().run_until_complete(server)


async def _engine_server(arguments: argparse.Namespace) -> None:
    config = _read_config(EngineConfig, ENGINE_CONFIG_VARIABLE)
    from serving.engine_server.assignments import AssignmentFile
    from serving.engine_server.lifecycle import serve
    from serving.engine_server.usage_meter import UsageMeter

    cache, key = _cache(arguments), _take_secret(COMPILE_KEY_VARIABLE)
    compiled: CompileCache | None = _local_compile_cache()
    if arguments.downloader:  # its archives come from a bucket that others can write to
        compiled = CompileCache(cache / COMPILED_FOLDER, key) if key else None
    meter = UsageMeter(_read_config(UsageSettings, USAGE_VARIABLE) if os.environ.get(USAGE_VARIABLE) else None)
    assignments = AssignmentFile(arguments.as_engine)
    await serve(config, assignments, _listen(arguments), cache, compiled, arguments.downloader, meter)


async def _predictor_server(arguments: argparse.Namespace) -> None:
    config, api_key = _read_config(PredictorConfig, CONFIG_VARIABLE), _take_secret(API_KEY_VARIABLE)
    refuse_if_any(f"${CONFIG_VARIABLE}", config.serving.problems_with(config.generation_params))
    listener = _listen(arguments)
    if arguments.engine:
        await _serve_on_shared_engine(arguments, config, api_key, listener)
        return
    model, reward = _start_downloads(arguments)
    from serving.server import serve  # imported while the downloads run

    def start(startup: ModuleType, cleanup: AsyncExitStack) -> Any:
        return startup.load_predictor(config, model, reward, cleanup, _local_compile_cache())

    await serve(config, api_key, listener, start)


async def _serve_on_shared_engine(
    arguments: argparse.Namespace, config: PredictorConfig, api_key: str | None, listener: socket.socket
) -> None:
    from serving.predictor.engine_client import Adapter, EngineAddress, EngineClient
    from serving.server import serve

    address = EngineAddress(arguments.engine, _take_secret(ENGINE_TOKEN_VARIABLE) or "")
    client = EngineClient(address, arguments.caller or config.name, config.tokenizer_changes.end_tokens)

    async def open_adapter(folder: Path) -> Adapter:
        while os.environ.get(FOLLOW_BUILD_VARIABLE) and not (folder / MANIFEST).exists():
            await asyncio.sleep(0.02)
        return Adapter(await asyncio.to_thread(verify_adapter, folder), folder / ADAPTER_SAFETENSORS)

    def start(startup: ModuleType, cleanup: AsyncExitStack) -> Any:
        return startup.join_engine(config, client, arguments.adapter and open_adapter(arguments.adapter), cleanup)

    await serve(config, api_key, listener, start, client.watch)


def _start_downloads(arguments: argparse.Namespace) -> tuple[Download, Download | None]:
    cache, wait_for_build = _cache(arguments), bool(os.environ.get(FOLLOW_BUILD_VARIABLE))
    model = start_download(arguments.model, "model", cache, wait_for_build)
    if not arguments.reward:
        return model, None
    both_in_s3 = model.shards and arguments.reward.startswith("s3://")
    same_folder = both_in_s3 and cache_folder(cache, arguments.model) == cache_folder(cache, arguments.reward)
    return model, start_download(
        arguments.reward, "reward", cache / "_reward" if same_folder else cache, wait_for_build
    )


def _local_compile_cache() -> CompileCache:
    return CompileCache(user_cache.cache_folder() / "compiled")


def _cache(arguments: argparse.Namespace) -> Path:
    return Path(arguments.cache or platformdirs.user_cache_path("slipway") / "models")


def _take_secret(variable: str) -> str | None:
    """Takes a secret out of the environment, so that no child process inherits it."""
    return os.environ.pop(variable, "").strip() or None


def _read_config(schema: type[Config], variable: str) -> Config:
    try:
        return schema.model_validate_json(os.environ.get(variable) or "{}")
    except ValidationError as error:
        problems = [": ".join(filter(None, [".".join(map(str, p["loc"])), p["msg"]])) for p in error.errors()]
        refuse_if_any(f"${variable}", problems)
        raise


def _listen(arguments: argparse.Namespace) -> socket.socket:
    if not 0 <= arguments.port < 2**16:
        raise RefusedError(f"--port is {arguments.port}, but must be from 0 to 65535.")
    try:
        if arguments.fd is not None:
            listener = socket.socket(fileno=arguments.fd)
            listener.set_inheritable(False)
        else:
            family = socket.AF_INET6 if ":" in arguments.host else socket.AF_INET
            listener = socket.create_server((arguments.host, arguments.port), family=family, backlog=1024)
        # Accepted connections inherit this option, which asyncio sets only on its own sockets.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        address = f"{arguments.host}:{arguments.port}" if arguments.fd is None else f"file descriptor {arguments.fd}"
        raise SlipwayError(f"Cannot listen on {address}: {error.strerror}.") from None
    log.info("Listening on %s port %d.", *listener.getsockname()[:2])
    return listener


def _exit(code: int, message: str | None = None) -> NoReturn:
    """Exits immediately, without waiting for threads that are still downloading or loading."""
    if message:
        print(message, file=sys.stderr, flush=True)
    os._exit(code)


if __name__ == "__main__":
    main()
