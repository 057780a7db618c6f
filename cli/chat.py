"""`slipway chat`: a conversation with a deployed model, in the terminal."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cli.options import IdArgument, JsonOption, PlatformOption, say, say_json, tell
from submission.errors import RefusedError, SlipwayError

if TYPE_CHECKING:
    from checks.client import HttpEndpoint

_HELP = "/prompt and /candidates show or hide those, /reset forgets the chat, and /quit or Ctrl-D ends it."
_COMMANDS = ("/prompt", "/candidates", "/reset", "/help", "/quit")


def chat(
    identifier: IdArgument,
    messages: Annotated[
        list[str] | None, typer.Option("--message", "-m", help="Say this, and end. Default: read standard input.")
    ] = None,
    memory: Annotated[str, typer.Option(help="Who the bot is.")] = "A friendly, helpful assistant.",
    prompt: Annotated[str | None, typer.Option(help="The scene that the chat starts from.")] = None,
    bot_name: Annotated[str, typer.Option(help="Fills {bot_name}.")] = "Assistant",
    user_name: Annotated[str, typer.Option(help="Fills {user_name}.")] = "User",
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Show the text that the model is given.")] = False,
    candidates: Annotated[bool, typer.Option("--candidates", help="Show every candidate, with its score.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk to a deployed model. With --json, it prints the list of predictions at the end."""
    from fleet.core import Fleet

    if bot_name == user_name:
        raise RefusedError(f"--bot-name and --user-name are both {bot_name}, so the model could not tell who spoke.")
    scene = {"memory": memory, "prompt": prompt, "bot_name": bot_name, "user_name": user_name}
    fleet = Fleet(platform)
    with fleet.endpoint(fleet.find_id(identifier)) as (endpoint, _):
        # Any revision will do, so that a chat goes on through an update.
        talk = _Talk(replace(endpoint, revision=None), scene, show_prompt, candidates)
        if as_json:
            say_json([talk.ask(message) for message in messages or _piped()])
        elif messages or not sys.stdin.isatty():
            for message in messages or _piped():
                talk.show(talk.ask(message))
        else:
            tell(f"Talking to {identifier}. {_HELP}")
            _converse(talk)


@dataclass
class _Talk:
    endpoint: "HttpEndpoint"
    scene: dict[str, Any]
    show_prompt: bool
    candidates: bool
    history: list[dict[str, str]] = field(default_factory=list)

    def ask(self, message: str) -> dict[str, Any]:
        """A message that gets no reply stays out of the history."""
        from checks.client import predict

        # Bytes that the terminal's encoding cannot explain arrive as surrogates, which are not text.
        text = message.encode(errors="surrogateescape").decode(errors="replace")
        history = [*self.history, {"sender": self.scene["user_name"], "message": text}]
        prediction = predict(self.endpoint, {**self.scene, "chat_history": history}, candidates=self.candidates)
        self.history = [*history, {"sender": self.scene["bot_name"], "message": prediction["model_output"].strip()}]
        return prediction

    def show(self, prediction: dict[str, Any]) -> None:
        if self.show_prompt:
            say(f"--- prompt, {prediction.get('usage', {}).get('prompt_tokens', '?')} tokens ---")
            say(f"{prediction.get('model_input', '')}\n---")
        for candidate in sorted(prediction.get("candidates", []), key=_best_first):
            mark = "*" if candidate["text"] == prediction["model_output"] else " "
            score = "" if candidate.get("score") is None else f"{candidate['score']:.3f}"
            say(f"{mark} {score:>8}  {json.dumps(candidate['text'], ensure_ascii=False)}")
        say(f"{self.scene['bot_name']}: {prediction['model_output'].strip()}")

    def obey(self, command: str) -> None:
        if command == "/reset":
            self.history = []
            tell("The chat starts again.")
        elif command == "/prompt":
            self.show_prompt = not self.show_prompt
            tell(f"The prompt is {'shown' if self.show_prompt else 'hidden'} from now on.")
        elif command == "/candidates":
            self.candidates = not self.candidates
            tell(f"The candidates are {'shown' if self.candidates else 'hidden'} from now on.")
        else:
            tell(_HELP)


def _converse(talk: _Talk) -> None:
    """An error, or Ctrl-C while waiting, loses that one message and not the chat."""
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing)
    while True:
        try:
            line = input(f"{talk.scene['user_name']}: ").strip()
        except (EOFError, KeyboardInterrupt):
            say()
            return
        try:
            if line == "/quit":
                return
            if line in _COMMANDS:
                talk.obey(line)
            elif line:
                talk.show(talk.ask(line))
        except SlipwayError as error:
            tell(f"error: {error}")
        except KeyboardInterrupt:
            tell("\nThat message was dropped.")


def _piped() -> Iterator[str]:
    """One message a line."""
    return (text for line in sys.stdin.buffer if (text := line.decode("utf-8-sig", errors="replace").strip()))


def _best_first(candidate: dict[str, Any]) -> float:
    return float("inf") if candidate.get("score") is None else -float(candidate["score"])
