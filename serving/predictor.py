"""Best of N: format, generate, score, choose."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from serving.asking import Details, Instance, Place
from serving.engine import Candidate, Engine, Generation, Job
from serving.formatting import formatting_for
from serving.pace import Pace
from serving.replies import Reply, ReplyReader
from serving.scoring import Passage, bot_passage, likelihood, text_passage
from serving.tokenizer import ModelTokenizer
from submission.chat.thoughts import Thoughts
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, Prompt, cut_from_left
from submission.prompts.text import Text
from submission.settings.serving import PredictorConfig
from submission.spec import Formatter, GenerationParams

if TYPE_CHECKING:
    from serving.reward import RewardModel

STAGES = ("queue", "prefill", "decode", "reward")
_MOST_LOGPROBS = 2**17


@dataclass(frozen=True)
class Scored:
    reply: Reply
    score: float
    reward_input: str | None
    mean_logprob: float = 0.0
    ids: Sequence[int] = ()
    places: Sequence[Place] = ()

    @classmethod
    def of(cls, made: Candidate, score: float, reward_input: str | None = None) -> "Scored":
        return cls(made.reply, score, reward_input, made.mean_logprob, made.ids, made.places)


@dataclass(frozen=True)
class Prediction:
    prompt: Prompt
    # The winner first.
    candidates: list[Scored]
    cached_tokens: int
    # By stage.
    seconds: dict[str, float]
    # Of each of the prompt's tokens but the first, where they were asked for.
    places: Sequence[Place] = ()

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
        self.pace = Pace()
        self._turns = asyncio.Semaphore(self.engine.concurrency)
        self._formatting = formatting_for(self.config.formatter, self.tokenizer)
        self._for_reward = formatting_for(self.config.reward_formatter, self.reward.tokenizer) if self.reward else None

    def close(self) -> None:
        for formatting in filter(None, (self._formatting, self._for_reward)):
            formatting.close()

    async def predict(
        self,
        instances: Sequence[Instance],
        params: GenerationParams,
        ignore_eos: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        on_text: Callable[[str], None] | None = None,
        details: Details | None = None,
    ) -> list[Prediction]:
        """All instances are formatted first, so that one which is refused wastes no work.

        `on_text` is a `Job`'s, and is called only if one candidate is all there is.
        """
        on_text = on_text if len(instances) * Job([], params).count == 1 else None
        arguments, details = template_arguments or {}, details or Details()
        self._check_ids("stop_token_ids", details.stop_token_ids)
        prompts = await asyncio.to_thread(lambda: [self._format(each, arguments, details) for each in instances])
        if details.echo and (details.likeliest or 0) * sum(len(prompt.ids) for prompt, _ in prompts) > _MOST_LOGPROBS:
            raise RefusedError(f"With echo, logprobs times the prompts' tokens may be at most {_MOST_LOGPROBS:,}.")
        tasks = []
        for instance, (prompt, thoughts) in zip(instances, prompts, strict=True):
            job = Job(prompt.ids, params, ignore_eos, thoughts, on_text, details.likeliest, details.stop_token_ids)
            asked = prompt.text.string if isinstance(instance, list) else instance
            tasks.append(asyncio.ensure_future(self._predict(asked, prompt, job, details.echo)))
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def perplexity(self, text: str) -> tuple[float | None, int]:
        """Of the end of `text` that fits the window, and the number of its tokens. None if it is not finite."""
        scored = await self.score_text(text)
        return scored["perplexity"], scored["tokens"]

    async def score_text(self, text: str, likeliest: int = 0, as_saved: bool = False) -> dict[str, Any]:
        passage, kept = await asyncio.to_thread(text_passage, text, self.tokenizer, self.window)
        if likeliest * len(passage.counted) > _MOST_LOGPROBS:
            raise RefusedError(f"top_logprobs times the text's tokens may be at most {_MOST_LOGPROBS:,}.")
        decoded = ReplyReader(self.tokenizer, (), ()).read(passage.ids).text
        about: dict[str, Any] = {"tokens": len(passage.ids), "characters": len(kept), "decoded": decoded}
        async with self._turn():
            if as_saved:
                about["decoded_as_saved"] = await asyncio.to_thread(self.tokenizer.round_trip_as_saved, kept)
            if not likeliest:
                return await likelihood(self.engine, [passage]) | about
            places = await self.engine.likeliest(passage.ids, likeliest)
        finite = [{token: value for token, value in place.items() if math.isfinite(value)} for place in places]
        return about | {"ids": passage.ids, "top_logprobs": finite}

    async def score_conversations(self, conversations: Sequence[Conversation], own_template: bool) -> dict[str, Any]:
        """`own_template` takes the model's own in place of the submission's formatter."""
        passages = await asyncio.to_thread(self._passages, conversations, own_template)
        is_unused = bool(self.tokenizer.chat_template) and not self.config.formatter.chat_template
        async with self._turn():
            return await likelihood(self.engine, passages) | {"unused_chat_template": is_unused}

    def _passages(self, conversations: Sequence[Conversation], own_template: bool) -> list[Passage]:
        with ExitStack() as stack:
            formatting = self._formatting
            if own_template and not self.config.formatter.chat_template:
                formatting = stack.enter_context(closing(formatting_for(Formatter(chat_template=True), self.tokenizer)))
            return [bot_passage(conversation, formatting, self.window) for conversation in conversations]

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[float]:
        """Waits for the engine, and gives the seconds that took."""
        started = time.perf_counter()
        async with self._turns:
            yield time.perf_counter() - started

    def _format(
        self, instance: Instance, arguments: Mapping[str, Any], details: Details
    ) -> tuple[Prompt, Thoughts | None]:
        if isinstance(instance, Conversation):
            prompt = self._formatting.prompt(instance, self.window, arguments)
            thoughts = self._formatting.thoughts(prompt, instance)
        else:
            prompt, thoughts = self._finished(instance, details.add_special_tokens), None
            if details.echo and len(prompt.text if isinstance(instance, str) else prompt.ids) < len(instance):
                raise RefusedError(
                    f"With echo a prompt is not cut, and this one has more than {self.window:,} tokens. "
                    "Shorten it, or raise the submission's max_input_tokens."
                )
        if not prompt.ids:
            raise RefusedError("The prompt is empty, so the model has nothing to continue.")
        return prompt, thoughts

    def _finished(self, prompt: str | list[int], add_special_tokens: bool) -> Prompt:
        if isinstance(prompt, str):
            tokenizer = self.tokenizer if add_special_tokens else self.tokenizer.unframed()
            return cut_from_left(Text.trusted(prompt), tokenizer, self.window)
        self._check_ids("The prompt", ids := prompt[-self.window :])
        return Prompt(Text.trusted(self.tokenizer.decode(ids)), ids)

    def _check_ids(self, holder: str, ids: Sequence[int]) -> None:
        if (largest := max(ids, default=0)) >= self.tokenizer.size:
            raise RefusedError(
                f"{holder} has the token id {largest}, and the model's end at {self.tokenizer.size - 1}."
            )

    async def _predict(self, instance: Conversation | str, prompt: Prompt, job: Job, echo: bool) -> Prediction:
        async with self._turn() as waited:
            started, places = time.perf_counter(), []
            if echo and job.likeliest is not None:
                places = await self.engine.likeliest(prompt.ids, job.likeliest)
            echoing = time.perf_counter() - started if places else 0.0
            generation = await self.engine.generate(job)
            started = time.perf_counter()
            scored = await self._score(instance, generation)
            scoring = time.perf_counter() - started if self.reward else 0.0
        ranked = sorted(scored, key=lambda one: (bool(one.reply.text.strip()), one.score), reverse=True)
        reading, longest = echoing + generation.prefill_seconds, max(scored, key=lambda one: one.reply.tokens).reply
        self.pace.learn(reading + scoring, generation.decode_seconds, longest.tokens, longest.stopped)
        seconds = dict(zip(STAGES, (waited, reading, generation.decode_seconds, scoring), strict=True))
        return Prediction(prompt, ranked, generation.cached_tokens, seconds, places)

    async def _score(self, instance: Conversation | str, generation: Generation) -> list[Scored]:
        if self.reward is None:
            return [Scored.of(one, one.mean_logprob) for one in generation.candidates]
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._reward_thread, self._rewarded, self.reward, instance, generation.candidates
        )

    def _rewarded(self, reward: "RewardModel", instance: Conversation | str, made: list[Candidate]) -> list[Scored]:
        window = max(self.config.generation_params.reward_max_token_input, reward.tokenizer.added_tokens + 1)
        window = min(window, reward.context or window)
        # Equal candidates are scored once.
        texts = list(dict.fromkeys(one.reply.text for one in made))
        if isinstance(instance, str):
            prompts = [cut_from_left(Text.trusted(instance) + Text.typed(t), reward.tokenizer, window) for t in texts]
        else:
            assert self._for_reward
            prompts = self._for_reward.with_replies(instance, texts, window)
        inputs = dict(zip(texts, prompts, strict=True))
        scores = dict(zip(inputs, reward.score([prompt.ids for prompt in inputs.values()]), strict=True))
        return [Scored.of(one, scores[one.reply.text], inputs[one.reply.text].text.string) for one in made]
