"""Best of N: format, generate, score, choose."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from serving.engine import Engine, Generation, Job
from serving.replies import Reply
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompt import Conversation, Prompt, cut_from_left, format_prompt, write_conversation
from submission.prompt_text import Text
from submission.serving import PredictorConfig
from submission.spec import GenerationParams

if TYPE_CHECKING:
    from serving.reward import RewardModel

STAGES = ("queue", "prefill", "decode", "reward")
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Scored:
    reply: Reply
    score: float
    reward_input: str | None


@dataclass(frozen=True)
class Prediction:
    prompt: Prompt
    # The winner first.
    candidates: list[Scored]
    cached_tokens: int
    # By stage.
    seconds: dict[str, float]

    @property
    def best(self) -> Scored:
        return self.candidates[0]

    @property
    def usage(self) -> dict[str, int]:
        generated = sum(candidate.reply.tokens for candidate in self.candidates)
        return {"prompt_tokens": len(self.prompt.ids), "completion_tokens": generated}


@dataclass
class Predictor:
    config: PredictorConfig
    engine: Engine
    tokenizer: ModelTokenizer
    # The longest prompt: max_input_tokens, unless the model's context is too short for it.
    window: int
    reward: "RewardModel | None" = None
    _reward_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "reward"))

    def __post_init__(self) -> None:
        self._turns = asyncio.Semaphore(self.engine.concurrency)

    async def predict(
        self, instances: list[Conversation | str], params: GenerationParams, ignore_eos: bool = False
    ) -> list[Prediction]:
        """All instances are formatted first, so that one which is refused wastes no work."""
        prompts = await asyncio.to_thread(lambda: [self._format(instance) for instance in instances])
        tasks = [
            asyncio.ensure_future(self._predict(instance, prompt, Job(prompt.ids, params, ignore_eos)))
            for instance, prompt in zip(instances, prompts, strict=True)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def perplexity(self, text: str) -> tuple[float | None, int]:
        """Of the end of `text` that fits the window, and the number of its tokens. None if it is not finite."""
        ids = (await asyncio.to_thread(cut_from_left, Text.typed(text), self.tokenizer, self.window)).ids
        if len(ids) < 2:
            raise RefusedError("text must have at least two tokens.")
        async with self._turn():
            logprobs = await self.engine.logprobs(ids)
        loss = -fmean(logprobs) if all(map(math.isfinite, logprobs)) else math.inf
        return (math.exp(loss) if loss < _LARGEST_EXPONENT else None), len(ids)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[float]:
        """Waits for the engine, and gives the seconds that took."""
        started = time.perf_counter()
        async with self._turns:
            yield time.perf_counter() - started

    def _format(self, instance: Conversation | str) -> Prompt:
        if isinstance(instance, str):
            prompt = cut_from_left(Text.trusted(instance), self.tokenizer, self.window)
        else:
            prompt = format_prompt(instance, self.config.formatter, self.tokenizer, self.window)
        if not prompt.ids:
            raise RefusedError("The prompt is empty, so the model has nothing to continue.")
        return prompt

    async def _predict(self, instance: Conversation | str, prompt: Prompt, job: Job) -> Prediction:
        async with self._turn() as waited:
            generation = await self.engine.generate(job)
            started = time.perf_counter()
            scored = await self._score(instance, generation)
            scoring = time.perf_counter() - started if self.reward else 0.0
        ranked = sorted(scored, key=lambda one: (bool(one.reply.text.strip()), one.score), reverse=True)
        seconds = (waited, generation.prefill_seconds, generation.decode_seconds, scoring)
        return Prediction(prompt, ranked, generation.cached_tokens, dict(zip(STAGES, seconds, strict=True)))

    async def _score(self, instance: Conversation | str, generation: Generation) -> list[Scored]:
        if self.reward is None:
            return [Scored(candidate.reply, candidate.mean_logprob, None) for candidate in generation.candidates]
        replies = [candidate.reply for candidate in generation.candidates]
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reward_thread, self._rewarded, self.reward, instance, replies)

    def _rewarded(self, reward: "RewardModel", instance: Conversation | str, replies: list[Reply]) -> list[Scored]:
        window = max(self.config.generation_params.reward_max_token_input, reward.tokenizer.added_tokens + 1)
        window = min(window, reward.context or window)
        if isinstance(instance, str):
            conversation = Text.trusted(instance)
        else:
            conversation = write_conversation(instance, self.config.reward_formatter, window)
        # Equal candidates are scored once.
        inputs = {
            text: cut_from_left(conversation + Text.typed(text), reward.tokenizer, window)
            for text in dict.fromkeys(reply.text for reply in replies)
        }
        scores = dict(zip(inputs, reward.score([prompt.ids for prompt in inputs.values()]), strict=True))
        return [Scored(reply, scores[reply.text], inputs[reply.text].text.string) for reply in replies]
