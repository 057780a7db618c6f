"""Entry point of `python -m serving`, the model server. Both the local and the Kubernetes target run it."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import platformdirs
from pydantic import ValidationError

from serving.artifacts.cache import cache_folder, fetch_artifact, fetch_artifact_by_shard
from serving.artifacts.shard_downloader import ShardDownloader
from storage.store import is_loopback
from submission.errors import RefusedError, SlipwayError, refuse_if_any
from submission.settings.serving import API_KEY_VARIABLE, CONFIG_VARIABLE, FOLLOW_BUILD_VARIABLE, PredictorConfig
from submission.spec import Role

log = logging.getLogger("serving")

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
    parser.add_argument("--model", required=True, metavar="URI_OR_FOLDER", help="the chat model's artifact")
    parser.add_argument("--reward", metavar="URI_OR_FOLDER", help="a reward model's artifact, to rank candidates")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="the download folder for s3:// artifacts")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="the port, or 0 for any free one (default: %(default)s)")
    parser.add_argument("--fd", type=int, metavar="N", help="an inherited listening socket; replaces --host and --port")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    config = _read_config()
    refuse_if_any(f"${CONFIG_VARIABLE}", config.serving.problems_with(config.generation_params))
    listener = _listen(arguments)
    cache = arguments.cache or platformdirs.user_cache_path("slipway") / "models"
    pool = ThreadPoolExecutor(2, "download")
    wait_for_build = bool(os.environ.get(FOLLOW_BUILD_VARIABLE))
    store_is_local = is_loopback(os.environ.get("AWS_ENDPOINT_URL_S3", ""))

    def download(source: str, role: Role, cache: Path) -> tuple[Future[Path], ShardDownloader | None]:
        if not source.startswith("s3://"):
            return pool.submit(fetch_artifact, source, role, cache), None
        downloader = ShardDownloader(cache_folder(cache, source), wait_for_build, store_is_local)
        return pool.submit(fetch_artifact_by_shard, source, role, cache, downloader), downloader

    model, downloader = download(arguments.model, "model", cache)
    reward = None
    if arguments.reward:
        both_in_s3 = downloader and arguments.reward.startswith("s3://")
        same_folder = both_in_s3 and cache_folder(cache, arguments.model) == cache_folder(cache, arguments.reward)
        reward, _ = download(arguments.reward, "reward", cache / "_reward" if same_folder else cache)

    from serving.server import serve  # imported while the downloads run

    api_key = os.environ.pop(API_KEY_VARIABLE, "").strip() or None
    # asyncio.run would wait at exit for a thread that is still loading.
    asyncio.new_event_loop().run_until_complete(serve(config, api_key, listener, model, reward, downloader))


def _read_config() -> PredictorConfig:
    try:
        return PredictorConfig.model_validate_json(os.environ.get(CONFIG_VARIABLE) or "{}")
    except ValidationError as error:
        problems = [": ".join(filter(None, [".".join(map(str, p["loc"])), p["msg"]])) for p in error.errors()]
        refuse_if_any(f"${CONFIG_VARIABLE}", problems)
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
