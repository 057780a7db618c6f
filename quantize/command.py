"""The command line of `python -m quantize`."""

import argparse
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import get_args

from quantize.build import build
from quantize.progress import Display, Progress
from quantize.workers import GRACE_SECONDS
from submission.errors import RefusedError, SlipwayError
from submission.sources import ADAPTER_CONFIG, is_folder, parse_source, split_url
from submission.spec import Profile, Role
from submission.unexpected_errors import as_error

_STOPPED = "The build was stopped. The same command goes on from the shards that are finished."


class _Signalled(BaseException):
    pass


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    display = Display(options.progress)
    try:
        try:
            _run(options, Progress(display))
        finally:
            display.close()
    except SlipwayError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except _Signalled:
        print(_STOPPED, file=sys.stderr)
        return 1
    except BrokenPipeError:
        print("The build was stopped, since nothing reads its progress any more.", file=sys.stderr)
        return 1
    except OSError as error:
        print(as_error(error), file=sys.stderr)
        return 1
    return 0


def stop_on_signals() -> None:
    def give_up() -> None:
        with suppress(OSError):
            print(_STOPPED, file=sys.stderr, flush=True)
        os._exit(1)

    def stop(number: int, frame: FrameType | None) -> None:
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.SIG_DFL)
        # Unwinding aborts the uploads, but it may also come to wait for a thread that hangs in a read.
        threading.Timer(GRACE_SECONDS + 0.5, give_up).start()
        raise _Signalled

    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, stop)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m quantize",
        description="Quantizes a checkpoint into a compressed-tensors artifact, with no copy of it on disk.",
        epilog="S3 is reached by the usual AWS variables, and the Hub by HF_TOKEN and HF_ENDPOINT.",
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
    parser.add_argument("--base-revision", help="as --revision, of the base")
    parser.add_argument("--merge-version", type=int, help="what preflight found; the build refuses any other")
    parser.add_argument("--role", choices=get_args(Role), default="model", help="a reward model is not quantized")
    parser.add_argument(
        "--copy-siblings",
        action="store_true",
        help="copy a finished s3://bucket/*/<DEST's last segment>/ if there is one",
    )
    parser.add_argument("--progress", choices=("auto", "json"), default="auto", help="json: one object a line")
    return parser


def _run(options: argparse.Namespace, progress: Progress) -> None:
    source, base = _source("SOURCE", options.source), options.base and _source("--base", options.base)
    if not re.fullmatch(r"s3://[\w.-]{3,}(/.*)?|(?!\w+:/).+", options.dest):
        raise RefusedError(f"DEST is {options.dest!r}, but must be s3://bucket/prefix/ or a folder.")
    build(
        source,
        options.dest,
        options.profile,
        revision=options.revision or split_url(options.source)[1] or "main",
        role=options.role,
        token=_token() if _may_reach_the_hub(source) else None,
        copy_siblings=options.copy_siblings,
        progress=progress,
        base=base or None,
        base_revision=options.base_revision or split_url(options.base or "")[1] or "main",
        merge_version=options.merge_version,
    )


def _source(argument: str, text: str) -> str:
    try:
        return parse_source(text, Path.cwd())
    except ValueError as error:
        raise RefusedError(f"{argument} is {text!r}, but {error}.") from None


def _may_reach_the_hub(source: str) -> bool:
    return not is_folder(source) or os.path.lexists(f"{source}/{ADAPTER_CONFIG}")


def _token() -> str | None:
    """HF_TOKEN, or else the one that `hf auth login` stored."""
    if "HF_TOKEN" in os.environ:
        return os.environ["HF_TOKEN"]
    from huggingface_hub import get_token

    return get_token()
