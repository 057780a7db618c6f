"""`slipway compare`: sends the same conversations to several submissions. It changes no stack."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.arguments import require_one_format
from cli.options import JsonOption, PlatformOption
from cli.output.console import echo, echo_json, log
from submission.errors import RefusedError
from submission.names import canonical_id
from submission.platform import Platform
from submission.prompts.conversation_files import read_conversations
from submission.prompts.prompt import Conversation
from submission.sources import parse_source, split_url

if TYPE_CHECKING:
    from checks.compare.judges import PairwiseJudge
    from checks.compare.runner import ComparedSubmission
    from fleet.core import Deployed

JUDGE_KEY_VARIABLE = "SLIPWAY_JUDGE_API_KEY"
_MAX_SUBMISSIONS = 32
# The stress check's timeout can be short, and a comparison must wait for slow replies too.
_MIN_TIMEOUT_SECONDS = 120


def compare(
    ids: Annotated[list[str], typer.Argument(metavar="ID ID...", help="The first id is the baseline.")],
    file: Annotated[
        Path | None, typer.Option("--conversations", metavar="FILE", help="Default: the stress check's conversations.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Requests per submission. Default: one per conversation.")
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="REPO|URL|none",
            help="A reward model, or an OpenAI-compatible server. Default: the platform file's default_reward.",
        ),
    ] = None,
    judge_model: Annotated[str | None, typer.Option(metavar="NAME", help="The model's name on that server.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="The sampling seed. Default: random.")] = None,
    html: Annotated[
        Path | None, typer.Option("--html", "-o", metavar="FILE", help="Also write a page with plots and replies.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send the same conversations to deployed submissions, and show which is better, faster and smaller."""
    from checks.client import run_coroutine
    from checks.compare import runner
    from cli.commands.compare import page, text
    from cli.output.html import save_page
    from cli.output.progress import sequential_progress
    from fleet.core import Fleet

    require_one_format(markdown, as_json)
    if not 2 <= len(ids) <= _MAX_SUBMISSIONS or len(set(map(canonical_id, ids))) < len(ids):
        raise RefusedError(f"Name 2 to {_MAX_SUBMISSIONS} different submissions. `slipway ls` lists them.")
    if html and html.is_dir():
        raise RefusedError(f"{html} is a folder. Give --html the name of a file.")
    from_file, fleet = _read_conversation_file(file), Fleet(platform)
    seed = random.randrange(10**6) if seed is None else seed
    with ThreadPoolExecutor(4) as pool:
        stacks = list(pool.map(fleet.deployed, map(fleet.find_id, ids)))
    settings = fleet.platform if platform else stacks[0].record.plan.platform
    conversations = _select_conversations(from_file or settings.gate.conversations, stacks, requests, seed)
    with ExitStack() as connections, sequential_progress() as progress:
        submissions = [_connect(stack, connections) for stack in stacks]
        judge_context = _judge_context(judge, judge_model, settings)
        timeout = max(settings.gate.timeout, _MIN_TIMEOUT_SECONDS)
        if not isinstance(judge_context, nullcontext):
            progress("judge", "starting", 0)
        result = run_coroutine(
            runner.compare(submissions, conversations, judge_context, seed=seed, timeout=timeout, on_progress=progress)
        )
    if as_json:
        echo_json(result.model_dump(mode="json"))
    elif markdown:
        print(text.format_markdown(result))
    else:
        echo(text.format_plain(result))
    if html:
        save_page(html, page.render_page(result))
        log(f"Wrote {html}")


def _read_conversation_file(file: Path | None) -> tuple[Conversation, ...]:
    try:
        return tuple(read_conversations(file)) if file else ()
    except ValueError as error:
        raise RefusedError(f"{file} {error}") from None


def _select_conversations(
    given: tuple[Conversation, ...] | None, stacks: "list[Deployed]", requests: int | None, seed: int
) -> list[Conversation]:
    from checks.conversations import BUILT_IN_COUNT, cycle_conversations

    max_input_tokens = max(stack.record.plan.spec.generation_params.max_input_tokens for stack in stacks)
    count = requests or (len(given) if given else BUILT_IN_COUNT)
    return list(islice(cycle_conversations(given, max_input_tokens, seed), count))


def _connect(stack: "Deployed", connections: ExitStack) -> "ComparedSubmission":
    from checks.compare.results import SubmissionMetrics
    from checks.compare.runner import ComparedSubmission

    plan, facts = stack.record.plan, stack.record.plan.model.facts
    metrics = SubmissionMetrics(
        submission_id=plan.submission_id,
        model_repo=plan.spec.model_source,
        profile=facts.prequantized or plan.spec.profile,
        revision=plan.revision,
        artifact_bytes=facts.artifact_bytes,
    )
    return ComparedSubmission(connections.enter_context(stack.endpoint()), metrics)


def _judge_context(
    judge: str | None, model: str | None, settings: Platform
) -> "AbstractAsyncContextManager[PairwiseJudge | None]":
    from checks.compare.judges import chat_judge, reward_judge

    # `split_url` turns a Hub URL into a repo id, and leaves any other URL, a server's, as it is.
    if judge and judge.startswith(("http://", "https://")) and split_url(judge)[0] == judge:
        return chat_judge(judge, model, os.environ.get(JUDGE_KEY_VARIABLE))
    if model:
        raise RefusedError("--judge-model names a model on a server, so --judge must be that server's URL.")
    if judge is None and (reward := settings.default_reward):
        return reward_judge(reward.repo, reward.revision, reward.formatter)
    if judge in (None, "none"):
        return nullcontext()
    try:
        return reward_judge(parse_source(str(judge), beside=Path.cwd()), split_url(str(judge))[1] or "main")
    except ValueError as error:
        raise RefusedError(f"--judge {error}.") from None
