"""Entry point of `python -m serving`, which runs a predictor, a shared engine, or both in one process."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import platformdirs
from pydantic import BaseModel, ValidationError

from serving.artifacts.cache import cache_folder, fetch_artifact, fetch_artifact_by_shard, verify_adapter
from serving.artifacts.shard_downloader import ShardDownloader
from storage.manifest import MANIFEST
from storage.store import is_loopback
from submission.errors import RefusedError, SlipwayError, refuse_if_any
from submission.settings.engines import ENGINE_CONFIG_VARIABLE, ENGINE_TOKEN_VARIABLE, EngineConfig
from submission.settings.serving import API_KEY_VARIABLE, CONFIG_VARIABLE, FOLLOW_BUILD_VARIABLE, PredictorConfig
from submission.sources import ADAPTER_SAFETENSORS
from submission.spec import Role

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
    parser.add_argument("--reward", metavar="URI_OR_FOLDER", help="a reward model's artifact, to rank candidates")
    parser.add_argument("--adapter", type=Path, metavar="FOLDER", help="with --engine: an unmerged LoRA's artifact")
    parser.add_argument("--caller", metavar="NAME", help="with --engine: who shares this predictor's queue and cache")
    parser.add_argument(
        "--as-engine",
        action="store_true",
        help=f"serve predictors, as set in ${ENGINE_CONFIG_VARIABLE}; both need the same ${ENGINE_TOKEN_VARIABLE}",
    )
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="the download folder for s3:// artifacts")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="the port, or 0 for any free one (default: %(default)s)")
    parser.add_argument("--fd", type=int, metavar="N", help="an inherited listening socket; replaces --host and --port")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    if arguments.engine and (arguments.reward or arguments.as_engine):
        raise RefusedError("--engine names an engine that has the models, so --reward and --as-engine do not apply.")
    if arguments.adapter and not arguments.engine:
        raise RefusedError("--adapter needs --engine. To serve a LoRA by itself, build it merged.")
    server = _engine_server(arguments) if arguments.as_engine else _predictor_server(arguments)
    # asyncio.run would wait at exit for a thread that is still loading.
    asyncio.new_event_loop().run_until_complete(server)


async def _engine_server(arguments: argparse.Namespace) -> None:
    config = _read_config(EngineConfig, ENGINE_CONFIG_VARIABLE)
    if not (token := _take_secret(ENGINE_TOKEN_VARIABLE)):
        raise RefusedError(f"An engine answers only predictors that have its token. Set ${ENGINE_TOKEN_VARIABLE}.")
    listener = _listen(arguments)
    model, reward, downloader = _start_downloads(arguments)
    from serving.engine_server.server import serve  # imported while the downloads run

    await serve(config, token, listener, model, reward, _cache(arguments) / "_adapters", downloader)


async def _predictor_server(arguments: argparse.Namespace) -> None:
    config, api_key = _read_config(PredictorConfig, CONFIG_VARIABLE), _take_secret(API_KEY_VARIABLE)
    refuse_if_any(f"${CONFIG_VARIABLE}", config.serving.problems_with(config.generation_params))
    listener = _listen(arguments)
    if arguments.engine:
        await _serve_on_shared_engine(arguments, config, api_key, listener)
        return
    model, reward, downloader = _start_downloads(arguments)
    from serving.server import serve  # imported while the downloads run

    def start(startup: ModuleType, cleanup: AsyncExitStack) -> Any:
        folders = asyncio.wrap_future(model), asyncio.wrap_future(reward) if reward else None
        return startup.load_predictor(config, *folders, cleanup, downloader)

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


def _start_downloads(arguments: argparse.Namespace) -> tuple[Future[Path], Future[Path] | None, ShardDownloader | None]:
    """Returns the model's and the reward model's folders to come, and the downloader of the model's shards."""
    cache, pool = _cache(arguments), ThreadPoolExecutor(2, "download")
    wait_for_build = bool(os.environ.get(FOLLOW_BUILD_VARIABLE))
    store_is_local = is_loopback(os.environ.get("AWS_ENDPOINT_URL_S3", ""))

    def download(source: str, role: Role, cache: Path) -> tuple[Future[Path], ShardDownloader | None]:
        if not source.startswith("s3://"):
            return pool.submit(fetch_artifact, source, role, cache), None
        downloader = ShardDownloader(cache_folder(cache, source), wait_for_build, store_is_local)
        return pool.submit(fetch_artifact_by_shard, source, role, cache, downloader), downloader

    model, downloader = download(arguments.model, "model", cache)
    if not arguments.reward:
        return model, None, downloader
    both_in_s3 = downloader and arguments.reward.startswith("s3://")
    same_folder = both_in_s3 and cache_folder(cache, arguments.model) == cache_folder(cache, arguments.reward)
    return model, download(arguments.reward, "reward", cache / "_reward" if same_folder else cache)[0], downloader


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
