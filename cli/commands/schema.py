"""`slipway schema`: JSON Schemas, with which an editor completes and checks Slipway's files."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from cli.options import JsonOption, PlatformOption
from cli.output.console import echo_json


class SchemaKind(StrEnum):
    SUBMISSION = "submission"
    CHANNEL = "channel"
    PLATFORM = "platform"
    CONVERSATION = "conversation"


def schema(
    kind: Annotated[
        SchemaKind, typer.Argument(help="`conversation` is a line of `gate.conversations`.")
    ] = SchemaKind.SUBMISSION,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a JSON Schema for editors. A submission's includes the platform's limits."""
    from pydantic import TypeAdapter

    from submission.base_model import FrozenModel
    from submission.channel import ChannelSpec
    from submission.platform import Platform
    from submission.prompts.conversation_files import OpenAIConversation
    from submission.prompts.prompt import Conversation
    from submission.reading import read_platform
    from submission.spec import Spec

    models: dict[SchemaKind, type[FrozenModel]] = {
        SchemaKind.SUBMISSION: Spec,
        SchemaKind.CHANNEL: ChannelSpec,
        SchemaKind.PLATFORM: Platform,
    }
    shape: Any = Conversation | OpenAIConversation if kind == SchemaKind.CONVERSATION else models[kind]
    document = _standardize_bounds(TypeAdapter(shape).json_schema())
    if kind == SchemaKind.SUBMISSION:
        limits = read_platform(platform).limits
        for name, field in document["$defs"]["GenerationParams"]["properties"].items():
            if name in type(limits).model_fields:
                field["maximum"] = getattr(limits, name)
    echo_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **document, "title": f"Slipway {kind}"})


_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def _standardize_bounds(node: Any) -> Any:
    """Renames bounds such as `ge`, which pydantic emits after a validator, to JSON Schema's own keywords."""
    if isinstance(node, dict):
        return {_BOUNDS.get(key, key): _standardize_bounds(value) for key, value in node.items()}
    return [_standardize_bounds(item) for item in node] if isinstance(node, list) else node
