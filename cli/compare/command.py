"""`slipway compare`: the same conversations to several submissions. It changes no stack."""

import os
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.options import JsonOption, PlatformOption, say, say_json, tell
from submission.errors import RefusedError

if TYPE_CHECKING:
    from checks.compare.judges import PairwiseJudge
    from checks.compare.runner import ComparedSubmission
    from fleet.core import Deployed
    from submission.platform import Platform
    from submission.prompts.prompt import Conversation

JUDGE_KEY_VARIABLE = "SLIPWAY_JUDGE_API_KEY"
_MOST_SUBMISSIONS = 32
# A gate's own timeout is a budget. Here a slow reply is still wanted.
_LEAST_TIMEOUT = 120


def compare(
    ids: Annotated[list[str], typer.Argument(metavar="ID ID...", help="The first is the baseline.")],
    file: Annotated[Path | None, typer.Option("--conversations", metavar="FILE", help="Default: the gate's.")] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="How many to send to each. Default: each once.")
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="REPO|URL|none", help="A reward model, or an OpenAI-compatible server. Default: default_reward."
        ),
    ] = None,
    judge_model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask that server for.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="Repeats a comparison. Default: random.")] = None,
    html: Annotated[
        Path | None, typer.Option("--html", "-o", metavar="FILE", help="Also write a page with plots and replies.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    platform: PlatformOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send the same conversations to deployed submissions, and show which is better, faster and smaller."""
    import random
    from concurrent.futures import ThreadPoolExecutor

    from checks.client import run_coroutine
    from checks.compare import runner
    from cli import pages
    from cli.compare import page, text
    from cli.display import stages
    from fleet.core import Fleet
    from submission.names import canonical_id

    if markdown and as_json:
        raise RefusedError("--markdown and --json both want the standard output. Choose one.")
    if not 2 <= len(ids) <= _MOST_SUBMISSIONS or len(set(map(canonical_id, ids))) < len(ids):
        raise RefusedError(f"Name 2 to {_MOST_SUBMISSIONS} different submissions. `slipway ls` lists them.")
    if html and html.is_dir():
        raise RefusedError(f"{html} is a folder. Give --html the name of a file.")
    own, fleet, seed = _read(file), Fleet(platform), random.randrange(10**6) if seed is None else seed
    with ThreadPoolExecutor(4) as pool:
        stacks = list(pool.map(fleet.deployed, map(fleet.find_id, ids)))
    settings = fleet.platform if platform else stacks[0].record.plan.platform
    cycle_conversations = _conversations(own or settings.gate.conversations, stacks, requests, seed)
    with ExitStack() as opened, stages() as progress:
        entrants = [_entrant(stack, opened) for stack in stacks]
        judging, timeout = _judging(judge, judge_model, settings), max(settings.gate.timeout, _LEAST_TIMEOUT)
        if not isinstance(judging, nullcontext):
            progress("judge", "starting", 0)
        found = run_coroutine(
            runner.compare(entrants, cycle_conversations, judging, seed=seed, timeout=timeout, on_progress=progress)
        )
    if as_json:
        say_json(found.model_dump(mode="json"))
    elif markdown:
        print(text.markdown(found))
    else:
        say(text.plain(found))
    if html:
        pages.save(html, page.page(found))
        tell(f"Wrote {html}")


def _read(file: Path | None) -> "tuple[Conversation, ...]":
    from submission.prompts.conversation_files import read_conversations

    try:
        return tuple(read_conversations(file)) if file else ()
    except ValueError as error:
        raise RefusedError(f"{file} {error}") from None


def _conversations(
    own: "tuple[Conversation, ...] | None", stacks: "list[Deployed]", requests: int | None, seed: int
) -> "list[Conversation]":
    from checks.conversations import BUILT_IN_COUNT, cycle_conversations

    window = max(stack.record.plan.spec.generation_params.max_input_tokens for stack in stacks)
    return list(islice(cycle_conversations(own, window, seed), requests or (len(own) if own else BUILT_IN_COUNT)))


def _entrant(stack: "Deployed", opened: ExitStack) -> "ComparedSubmission":
    from checks.compare.results import SubmissionMetrics
    from checks.compare.runner import ComparedSubmission

    plan, facts = stack.record.plan, stack.record.plan.model.facts
    known = SubmissionMetrics(
        submission_id=plan.submission_id,
        model_repo=plan.spec.model_source,
        profile=facts.prequantized or plan.spec.profile,
        revision=plan.revision,
        artifact_bytes=facts.artifact_bytes,
    )
    return ComparedSubmission(opened.enter_context(stack.endpoint()), known)


def _judging(
    judge: str | None, model: str | None, settings: "Platform"
) -> "AbstractAsyncContextManager[PairwiseJudge | None]":
    from checks.compare.judges import chat_judge, reward_judge
    from submission.sources import parse_source, split_url

    if judge and judge.startswith(("http://", "https://")) and split_url(judge)[0] == judge:
        return chat_judge(judge, model, os.environ.get(JUDGE_KEY_VARIABLE))
    if model:
        raise RefusedError("--judge-model names a model on a server, so --judge must be that server's URL.")
    if judge is None and (usual := settings.default_reward):
        return reward_judge(usual.repo, usual.revision, usual.formatter)
    if judge in (None, "none"):
        return nullcontext()
    try:
        return reward_judge(parse_source(str(judge), beside=Path.cwd()), split_url(str(judge))[1] or "main")
    except ValueError as error:
        raise RefusedError(f"--judge {error}.") from None
