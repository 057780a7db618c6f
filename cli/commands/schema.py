"""`slipway schema`: JSON Schemas, with which an editor completes and checks Slipway's files."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo_json
from submission.channel import ChannelSpec
from submission.platform import Platform
from submission.prompts.conversation_files import OpenAIConversation
from submission.prompts.prompt import Conversation
from submission.reading import read_platform
from submission.spec import Spec


class SchemaKind(StrEnum):
    SUBMISSION = "submission"
    CHANNEL = "channel"
    PLATFORM = "platform"
    CONVERSATION = "conversation"


_TYPES: dict[SchemaKind, Any] = {
    SchemaKind.SUBMISSION: Spec,
    SchemaKind.CHANNEL: ChannelSpec,
    SchemaKind.PLATFORM: Platform,
    SchemaKind.CONVERSATION: Conversation | OpenAIConversation,
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def schema(
    kind: Annotated[
        SchemaKind, typer.Argument(help="`conversation` is a line of `gate.conversations`.")
    ] = SchemaKind.SUBMISSION,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a JSON Schema for editors. The submission schema includes the platform's limits."""
    document = _standardize_bounds(TypeAdapter(_TYPES[kind]).json_schema())
    if kind == SchemaKind.SUBMISSION:
        limits = read_platform(platform).limits
        for name, field in document["$defs"]["GenerationParams"]["properties"].items():
            if name in type(limits).model_fields:
                field["maximum"] = getattr(limits, name)
    echo_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **document, "title": f"Slipway {kind}"})


def _standardize_bounds(node: Any) -> Any:
    """Renames bounds such as `ge`, which pydantic emits after a validator, to JSON Schema's own keywords."""
    if isinstance(node, dict):
        return {_BOUNDS.get(key, key): _standardize_bounds(value) for key, value in node.items()}
    return [_standardize_bounds(item) for item in node] if isinstance(node, list) else node
