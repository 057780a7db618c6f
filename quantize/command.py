"""The command line of `python -m quantize`."""

import argparse
import os
import re
import signal
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from types import FrameType
from typing import get_args

from quantize.build import build
from quantize.progress import Progress, ProgressPrinter
from quantize.thread_pool import GRACE_SECONDS
from submission.errors import RefusedError, SlipwayError
from submission.sources import ADAPTER_CONFIG, is_folder, parse_source, split_url
from submission.spec import Profile, Role
from submission.unexpected_errors import to_slipway_error

_STOPPED = "The build was stopped. Run the same command again to resume from the finished shards."


class _Interrupted(BaseException):
    """SIGINT or SIGTERM arrived."""


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        with closing(ProgressPrinter(options.progress)) as printer:
            _run(options, Progress(printer))
    except SlipwayError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except _Interrupted:
        print(_STOPPED, file=sys.stderr)
        return 1
    except BrokenPipeError:
        print("The build was stopped, since nothing reads its progress any more.", file=sys.stderr)
        return 1
    except OSError as error:
        print(to_slipway_error(error), file=sys.stderr)
        return 1
    return 0


def stop_on_signals() -> None:
    def force_exit() -> None:
        with suppress(OSError):
            print(_STOPPED, file=sys.stderr, flush=True)
        os._exit(1)

    def stop(number: int, frame: FrameType | None) -> None:
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, signal.SIG_DFL)
        # Unwinding aborts the uploads, but it can block on a thread that hangs in a read.
        threading.Timer(GRACE_SECONDS + 0.5, force_exit).start()
        raise _Interrupted

    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, stop)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m quantize",
        description="Quantizes a checkpoint into a compressed-tensors artifact, with no copy of it on disk.",
        epilog="The usual AWS variables configure S3. HF_TOKEN and HF_ENDPOINT configure the Hub.",
    )
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a Hugging Face repo id, its URL, owner/name//subfolder, or a folder; a model or a LoRA",
    )
    parser.add_argument("dest", metavar="DEST", help="s3://bucket/prefix/, or a folder")
    parser.add_argument("--profile", choices=get_args(Profile), default="w8a16", help="default: %(default)s")
    parser.add_argument("--revision", help="a branch, tag or commit; for a folder, the digest that it must have")
    parser.add_argument("--base", help="for a LoRA adapter: the model to merge it into; default: the one that it names")
    parser.add_argument("--base-revision", help="the base model's branch, tag or commit")
    parser.add_argument("--unmerged", action="store_true", help="write a LoRA alone, for an engine that has its base")
    parser.add_argument("--merge-version", type=int, help="fail unless the manifest would have this merge_version")
    parser.add_argument("--role", choices=get_args(Role), default="model", help="reward models are never quantized")
    parser.add_argument(
        "--copy-siblings",
        action="store_true",
        help="instead of building, copy the same artifact from any s3://bucket/*/<DEST's last segment>/",
    )
    parser.add_argument("--progress", choices=("auto", "json"), default="auto", help="json prints one object per line")
    return parser


def _run(options: argparse.Namespace, progress: Progress) -> None:
    source, base = _parse_source("SOURCE", options.source), options.base and _parse_source("--base", options.base)
    if not re.fullmatch(r"s3://[\w.-]{3,}(/.*)?|(?!\w+:/).+", options.dest):
        raise RefusedError(f"DEST is {options.dest!r}, but must be s3://bucket/prefix/ or a folder.")
    build(
        source,
        options.dest,
        options.profile,
        revision=options.revision or split_url(options.source)[1] or "main",
        role=options.role,
        token=_hub_token(source),
        copy_siblings=options.copy_siblings,
        progress=progress,
        base=base or None,
        base_revision=options.base_revision or split_url(options.base or "")[1] or "main",
        merge_version=options.merge_version,
        unmerged=options.unmerged,
    )


def _parse_source(argument: str, text: str) -> str:
    try:
        return parse_source(text, Path.cwd())
    except ValueError as error:
        raise RefusedError(f"{argument} is {text!r}, but {error}.") from None


def _hub_token(source: str) -> str | None:
    """Returns HF_TOKEN, or else the token that `hf auth login` stored. A whole model in a folder needs none."""
    if is_folder(source) and not os.path.lexists(f"{source}/{ADAPTER_CONFIG}"):
        return None
    if "HF_TOKEN" in os.environ:
        return os.environ["HF_TOKEN"]
    from huggingface_hub import get_token

    return get_token()
