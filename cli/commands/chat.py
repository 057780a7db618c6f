"""`slipway chat`: a conversation with a deployed model, in the terminal."""

import json
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.options import IdArgument, JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log
from http_support.headers import USER_HEADER
from submission.errors import RefusedError, SlipwayError

if TYPE_CHECKING:
    from checks.client import HttpEndpoint

_HELP = "/prompt and /candidates toggle their display, /reset clears the chat, and /quit or Ctrl-D ends it."
_SLASH_COMMANDS = ("/prompt", "/candidates", "/reset", "/help", "/quit")


def chat(
    identifier: IdArgument,
    messages: Annotated[
        list[str] | None, typer.Option("--message", "-m", help="Send this message and exit. Default: read stdin.")
    ] = None,
    memory: Annotated[str, typer.Option(help="The bot's persona.")] = "A friendly, helpful assistant.",
    prompt: Annotated[str | None, typer.Option(help="The scenario that the chat starts from.")] = None,
    bot_name: Annotated[str, typer.Option(help="The value of {bot_name} in the templates.")] = "Assistant",
    user_name: Annotated[str, typer.Option(help="The value of {user_name} in the templates.")] = "User",
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Show the model's full input text.")] = False,
    candidates: Annotated[bool, typer.Option("--candidates", help="Show every candidate, with its score.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Chat with a deployed model or a channel. With --json, print the list of predictions at the end."""
    from fleet.channels import open_endpoint
    from fleet.core import Fleet

    if bot_name == user_name:
        raise RefusedError(f"--bot-name and --user-name are both {bot_name}, so the model could not tell who spoke.")
    scene = {"memory": memory, "prompt": prompt, "bot_name": bot_name, "user_name": user_name}
    fleet = Fleet(platform)
    with open_endpoint(fleet, fleet.find_id(identifier)) as (endpoint, _):
        # The chat survives an update, and in a channel it stays with one member.
        endpoint = replace(endpoint, revision=None, headers={USER_HEADER: uuid.uuid4().hex})
        session = _ChatSession(endpoint, scene, show_prompt, candidates)
        if as_json:
            echo_json([session.send(message) for message in messages or _stdin_lines()])
        elif messages or not sys.stdin.isatty():
            for message in messages or _stdin_lines():
                session.print_reply(session.send(message))
        else:
            log(f"Talking to {identifier}. {_HELP}")
            _run_interactive(session)


@dataclass
class _ChatSession:
    endpoint: "HttpEndpoint"
    # The request fields that every message shares.
    scene: dict[str, Any]
    show_prompt: bool
    show_candidates: bool
    history: list[dict[str, str]] = field(default_factory=list)

    def send(self, message: str) -> dict[str, Any]:
        """Returns the prediction for `message`. The history grows only if the request succeeds."""
        from checks.client import predict

        # Bytes that are invalid in the terminal's encoding arrive as surrogates, which cannot be sent.
        text = message.encode(errors="surrogateescape").decode(errors="replace")
        history = [*self.history, {"sender": self.scene["user_name"], "message": text}]
        prediction = predict(self.endpoint, {**self.scene, "chat_history": history}, candidates=self.show_candidates)
        self.history = [*history, {"sender": self.scene["bot_name"], "message": prediction["model_output"].strip()}]
        return prediction

    def print_reply(self, prediction: dict[str, Any]) -> None:
        if self.show_prompt:
            echo(f"--- prompt, {prediction.get('usage', {}).get('prompt_tokens', '?')} tokens ---")
            echo(f"{prediction.get('model_input', '')}\n---")
        for candidate in sorted(prediction.get("candidates", []), key=_descending_score):
            marker = "*" if candidate["text"] == prediction["model_output"] else " "
            score = "" if candidate.get("score") is None else f"{candidate['score']:.3f}"
            echo(f"{marker} {score:>8}  {json.dumps(candidate['text'], ensure_ascii=False)}")
        echo(f"{self.scene['bot_name']}: {prediction['model_output'].strip()}")

    def run_command(self, command: str) -> None:
        if command == "/reset":
            self.history = []
            log("The chat starts again.")
        elif command == "/prompt":
            self.show_prompt = not self.show_prompt
            log(f"The prompt is {'shown' if self.show_prompt else 'hidden'} from now on.")
        elif command == "/candidates":
            self.show_candidates = not self.show_candidates
            log(f"The candidates are {'shown' if self.show_candidates else 'hidden'} from now on.")
        else:
            log(_HELP)


def _run_interactive(session: _ChatSession) -> None:
    """Reads and sends messages until the user quits. An error or Ctrl-C drops only the pending message."""
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing)
    while True:
        try:
            line = input(f"{session.scene['user_name']}: ").strip()
        except (EOFError, KeyboardInterrupt):
            echo()
            return
        try:
            if line == "/quit":
                return
            if line in _SLASH_COMMANDS:
                session.run_command(line)
            elif line:
                session.print_reply(session.send(line))
        except SlipwayError as error:
            log(f"error: {error}")
        except KeyboardInterrupt:
            log("\nThat message was dropped.")


def _stdin_lines() -> Iterator[str]:
    return (text for line in sys.stdin.buffer if (text := line.decode("utf-8-sig", errors="replace").strip()))


def _descending_score(candidate: dict[str, Any]) -> float:
    return float("inf") if candidate.get("score") is None else -float(candidate["score"])
