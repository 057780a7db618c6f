"""`slipway schema`: JSON Schemas, with which an editor completes and checks Slipway's files."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from cli.options import JsonOption, PlatformOption, say_json


class Kind(StrEnum):
    SUBMISSION = "submission"
    CHANNEL = "channel"
    PLATFORM = "platform"
    CONVERSATION = "conversation"


def schema(
    kind: Annotated[Kind, typer.Argument(help="A conversation is a line of the gate's file.")] = Kind.SUBMISSION,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a JSON Schema for editors. A submission's includes the platform's limits."""
    from pydantic import TypeAdapter

    from submission.base_model import Model
    from submission.channel import ChannelSpec
    from submission.platform import Platform
    from submission.prompts.conversation_files import Messages
    from submission.prompts.prompt import Conversation
    from submission.reading import read_platform
    from submission.spec import Spec

    models: dict[Kind, type[Model]] = {Kind.SUBMISSION: Spec, Kind.CHANNEL: ChannelSpec, Kind.PLATFORM: Platform}
    shape: Any = Conversation | Messages if kind == Kind.CONVERSATION else models[kind]
    document = _standard(TypeAdapter(shape).json_schema())
    if kind == Kind.SUBMISSION:
        limits = read_platform(platform).limits
        for name, field in document["$defs"]["GenerationParams"]["properties"].items():
            if name in type(limits).model_fields:
                field["maximum"] = getattr(limits, name)
    say_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **document, "title": f"Slipway {kind}"})


_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def _standard(node: Any) -> Any:
    """Pydantic leaves a bound under its own name where it follows a validator, and no editor knows those names."""
    if isinstance(node, dict):
        return {_BOUNDS.get(key, key): _standard(value) for key, value in node.items()}
    return [_standard(item) for item in node] if isinstance(node, list) else node
