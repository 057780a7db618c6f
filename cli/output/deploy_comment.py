"""Formats the results of `slipway up` as a pull-request comment."""

from collections.abc import Mapping
from typing import Any

from cli.output.markdown import MAX_COMMENT_BYTES, code_block, code_span
from submission.channel import format_shares
from submission.errors import RefusedError, SlipwayError

_MAX_LINES = 20


def deploy_comment(results: Mapping[str, dict[str, Any] | SlipwayError]) -> str:
    """Lists the failures first. It shows no URL, since the pull request may be public."""
    failed = sum(isinstance(result, SlipwayError) for result in results.values())
    blocks = ["## Slipway deploy", f"**{len(results) - failed} deployed, {failed} failed**"]
    ordered = sorted(results.items(), key=lambda item: not isinstance(item[1], SlipwayError))
    bytes_left = MAX_COMMENT_BYTES
    for number, (name, result) in enumerate(ordered):
        section = _section(name, result)
        if (bytes_left := bytes_left - len(section.encode())) < 0:
            blocks.append(f"To fit one comment, {len(ordered) - number} more are left out. See `slipway status`.")
            break
        blocks.append(section)
    return "\n\n".join(blocks) + "\n"


def _section(name: str, result: dict[str, Any] | SlipwayError) -> str:
    if isinstance(result, SlipwayError):
        outcome, text = "refused" if isinstance(result, RefusedError) else "failed", str(result)
    elif "traffic" in result:
        outcome, text = "deployed", f"Its shares are {format_shares(result['traffic'])}."
    elif result.get("expired"):
        outcome, text = "expired", "It stays so until its file changes, or it is redeployed."
    elif result["url"]:
        outcome, text = "deployed", result["stress"].get("text", "The stress check passed.")
    else:
        outcome, text = "inactive", "It has no endpoint, so nothing was checked."
    return f"### {code_span(name)}: {outcome}\n\n{code_block(text.splitlines()[:_MAX_LINES])}"
