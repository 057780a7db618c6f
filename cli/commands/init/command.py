"""`slipway init`, which writes a commented submission file for a model."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log
from submission.disk import write_atomically
from submission.errors import RefusedError
from submission.reading import parse_submission, read_platform


def init(
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A Hugging Face repo id, its URL, or a folder.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: <model>.yaml. With -, print it.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, a tag or a commit. Default: main.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    base: Annotated[str | None, typer.Option(help="A LoRA adapter's base model. Default: from its config.")] = None,
) -> None:
    """Write a submission file, with the model's own chat template and stop words."""
    from checks.preflight.suggested_settings import suggest_settings
    from cli.commands.init.submission_file import submission_yaml

    settings = read_platform(platform)
    source, revision = _parse_source(repo, revision)
    to_stdout = output == Path("-")
    path = output or Path(f"{Path(source).name.lower().lstrip('.-') or 'model'}.yaml")
    if not to_stdout and not force and os.path.lexists(path):
        raise RefusedError(f"{path} exists. Name another file with --output, or replace it with --force.")
    base, base_revision = _parse_source(base, None) if base else (None, "main")
    token, limits = os.environ.get("HF_TOKEN"), settings.limits
    suggestion = suggest_settings(source, revision, base=base, base_revision=base_revision, token=token, limits=limits)
    repo, base = (each and (each if to_stdout else _relative_to_file(path, each)) for each in (source, base or ""))
    text = submission_yaml(repo, revision, suggestion, (base, base_revision) if base else None)
    written = parse_submission(text, path, settings)
    if not to_stdout:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())
    for note in suggestion.notes:
        log(f"note: {note}")
    if as_json:
        file = None if to_stdout else str(path)
        echo_json({"file": file, "submission_id": written.submission_id, "spec": written.spec.model_dump(mode="json")})
    elif to_stdout:
        echo(text.rstrip("\n"))
    else:
        option = f" --platform {shlex.quote(str(platform))}" if platform else ""
        echo(f"Wrote {path}. Deploy it as {written.submission_id}: slipway up {shlex.quote(str(path))}{option}")


def _parse_source(repo: str, revision: str | None) -> tuple[str, str]:
    """Returns the source and revision, validated and normalized as a submission's own fields are."""
    fields = {"model_repo": repo, "model_revision": revision}
    spec = parse_submission(json.dumps(fields), Path("REPO")).spec
    return spec.model_source, spec.model_revision


def _relative_to_file(file: Path, source: str) -> str:
    """Returns `source` relative to the file's folder if it lies within, so that the two can be moved together."""
    folder = file.absolute().parent.resolve()
    return f"./{Path(source).relative_to(folder)}" if Path(source).is_relative_to(folder) else source
