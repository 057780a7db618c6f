"""The commands that deploy: up, submit, deactivate and redeploy."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.arguments import file_of, is_file, name_of
from cli.channels import say_shares
from cli.options import JsonOption, PlatformOption, say
from submission.errors import CapacityError, RefusedError, SlipwayError

if TYPE_CHECKING:
    from cli.batch import Job
    from fleet.automation.workspace import Listener
    from fleet.core import Deployed, Fleet
    from submission.reading import SubmissionFile

KeepFailed = Annotated[bool, typer.Option("--keep-failed", help="Leave a failed deployment for inspection.")]
Parallel = Annotated[int, typer.Option(min=1, help="How many submissions to work on at a time.")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...")]

_GREETING = {
    "memory": "Assistant is friendly, and answers in one sentence.",
    "prompt": "",
    "chat_history": [{"sender": "User", "message": "What is a good way to spend a rainy afternoon?"}],
    "bot_name": "Assistant",
    "user_name": "User",
}


def up(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    update_source: Annotated[bool, typer.Option("--update-source", help="Move the pinned commits forward.")] = False,
    keep_failed: KeepFailed = False,
    parallel: Parallel = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the verdicts as a pull-request comment.")] = False,
) -> None:
    """Create, update or repair the stack of each file, or of each file in a folder. Channels come last."""
    from cli.batch import conclude, run_in_turns
    from cli.verdicts import comment
    from fleet import capacity
    from fleet.changes.selection import display_path, select_files
    from fleet.core import Fleet

    if markdown and as_json:
        raise RefusedError("--markdown and --json both want the standard output. Choose one.")
    updates = _Updates(Fleet(platform), keep_failed, update_source)
    files = [file_of(file, platform) for file in files]
    several = len(files) > 1 or files[0].is_dir()
    chosen = select_files(files, None, platform)
    missing = [gone.path for gone in chosen.removed] + [gone.path for gone in chosen.removed_channels]
    refused = {display_path(path): RefusedError(f"{display_path(path)} does not exist.") for path in missing}
    refused |= {
        display_path(file.path): RefusedError(file.error) for file in (*chosen.files, *chosen.channels) if file.error
    }
    sound = {file.name: (file.path, file.content) for file in chosen.files if file.content and not file.error}
    over = capacity.capacity_refusals(updates.fleet, [content for _, content in sound.values()])
    refused |= {name: CapacityError(text) for name, text in over.items()}
    jobs = {name: updates.job(name, *file) for name, file in sound.items() if name not in over}
    channels = {file.name: updates.channel_job(file.path) for file in chosen.channels if not file.error}
    if not (jobs or channels or refused):
        raise RefusedError(f"{files[0]} holds no submission file (.yaml, .yml or .json).")
    results = {**run_in_turns([jobs, channels], parallel), **refused}
    if markdown:
        print(comment(results))
    conclude(results, (lambda _: None) if markdown else _one_line if several else updates.summary, as_json, several)


def submit(
    source: Annotated[str, typer.Argument(metavar="FILE|ID")],
    write: Annotated[Path | None, typer.Option(metavar="PATH", help="Save the new version's file here.")] = None,
    keep_failed: KeepFailed = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="A repeat with the same key returns the first submission.")
    ] = None,
) -> None:
    """Deploy a file, or an earlier submission again, as the next free version."""
    from cli.batch import conclude, run_all
    from fleet import submit as submitting
    from fleet.core import Fleet

    updates = _Updates(Fleet(platform), keep_failed)

    def job(listener: "Listener") -> dict[str, Any]:
        deployed = submitting.submit(
            updates.fleet, source, listener, idempotency_key=idempotency_key, keep_failed=keep_failed, write=write
        )
        return updates.finish(deployed)

    (result,) = run_all({source: job}, 1).values()
    if isinstance(result, SlipwayError) and result.submission_id is None:
        raise result
    identifier = result.submission_id if isinstance(result, SlipwayError) else result["submission_id"]
    conclude({str(identifier): result}, updates.summary, as_json, as_list=False)


def deactivate(ids: Ids, parallel: Parallel = 2, platform: PlatformOption = None, as_json: JsonOption = False) -> None:
    """Remove the endpoint, and keep the artifacts."""
    _set_active(ids, False, parallel, platform, as_json)


def redeploy(
    ids: Ids,
    parallel: Parallel = 2,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
    update_source: Annotated[
        bool, typer.Option("--update-source", help="Give one that was destroyed as expired the present commits.")
    ] = False,
) -> None:
    """Restore the endpoint from the stack's record, with no file and no rebuild. It also undoes an expiry."""
    _set_active(ids, True, parallel, platform, as_json, update_source)


def _set_active(
    ids: list[str], active: bool, parallel: int, platform: Path | None, as_json: bool, update_source: bool = False
) -> None:
    from cli.batch import conclude, run_all
    from fleet.core import Fleet
    from fleet.update import revive, set_active

    fleet = Fleet(platform)
    files = {name_of(argument, fleet): Path(argument) if is_file(argument) else None for argument in ids}

    def change(name: str, listener: "Listener") -> dict[str, Any]:
        if active:
            return revive(fleet, name, files[name], listener, update_source=update_source).outputs
        return set_active(fleet, name, False, listener).outputs

    results = run_all({name: partial(change, name) for name in files}, parallel)
    conclude(results, _one_line, as_json, as_list=len(ids) > 1)


def _one_line(outputs: dict[str, Any]) -> None:
    if "channel" in outputs:
        say_shares(outputs)
        return
    name, state = outputs["submission_id"], "has expired" if outputs.get("expired") else "is inactive"
    say(
        f"{name} is serving at {outputs['url']}"
        if outputs["url"]
        else f"{name} {state}: `slipway redeploy {name}` starts it."
    )


@dataclass
class _Updates:
    fleet: "Fleet"
    keep_failed: bool
    update_source: bool = False
    _done: dict[str, "Deployed"] = field(default_factory=dict)

    def job(self, name: str, file: Path, content: "SubmissionFile | None" = None) -> "Job":
        from fleet.update import update

        def run(listener: "Listener") -> dict[str, Any]:
            if content and self._has_expired(content):
                return {"submission_id": name, "url": None, "expired": True}
            options = {"keep_failed": self.keep_failed, "update_source": self.update_source}
            return self.finish(update(self.fleet, name, file, listener, **options))

        return run

    def finish(self, deployed: "Deployed") -> dict[str, Any]:
        """Keeps the submission for its summary, and returns its outputs."""
        self._done[deployed.record.plan.submission_id] = deployed
        return deployed.outputs

    def channel_job(self, file: Path) -> "Job":
        from fleet.channels import update_channel

        return lambda listener: update_channel(self.fleet, file, listener).outputs

    def _has_expired(self, file: "SubmissionFile") -> bool:
        from fleet.expiry import stays_destroyed

        with suppress(SlipwayError):  # the update meets the same fault, and explains it
            if stays_destroyed(self.fleet, file):
                state = self.fleet.backend.state(file.submission_id)
                return not (state and state.has_record)
        return False

    def summary(self, outputs: dict[str, Any]) -> None:
        from checks.stress.table import format_stress_table

        if "channel" in outputs or outputs.get("expired"):
            _one_line(outputs)
            return
        name = outputs["submission_id"]
        if outputs["url"]:
            say("\n" + "\n".join(format_stress_table(outputs["stress"])))
            say(f"\n{_sample(self._done[name])}\n")
        _one_line(outputs)
        option = f" --platform {self.fleet.platform_file}" if self.fleet.platform_file else ""
        if outputs["url"]:
            say(f"Talk to it:   slipway chat {name}{option}")
        say(f"Tear it down: slipway destroy {name}{option}")


def _sample(deployed: "Deployed") -> str:
    from checks.client import predict

    try:
        with deployed.endpoint() as endpoint:
            reply = predict(endpoint, _GREETING)["model_output"]
    except SlipwayError as error:
        return f"A sample request failed: {error}"
    return f"User: {_GREETING['chat_history'][0]['message']}\nAssistant: {reply.strip()}"  # type: ignore[index]
