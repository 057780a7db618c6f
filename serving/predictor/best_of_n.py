"""Best-of-N prediction: formats a prompt, generates N candidates, scores them and ranks them."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from serving.datatypes import Instance, RequestOptions, TextCallback, TokenLogprobs
from serving.engines.base import Candidate, GenerationRequest, InferenceEngine, RewardScorer
from serving.engines.replies import ReplyParser
from serving.predictor.formatting import make_formatting
from serving.predictor.latency import LatencyEstimator
from serving.predictor.perplexity import ScoredPassage, bot_passage, score_passages, text_passage
from serving.tokenizer import ModelTokenizer
from submission.chat.reasoning import ReasoningParser
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, Prompt, truncate_left
from submission.prompts.tagged_text import TaggedText
from submission.settings.serving import PredictorConfig
from submission.spec import Formatter, GenerationParams

_MAX_LOGPROBS = 2**17  # in one response


@dataclass(frozen=True)
class Prediction:
    prompt: Prompt
    candidates: list[Candidate]  # best first
    cached_tokens: int
    stage_seconds: dict[str, float]
    # One for each prompt token after the first, if the request has both echo and logprobs.
    prompt_logprobs: Sequence[TokenLogprobs] = ()

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def usage(self) -> dict[str, int]:
        generated = sum(candidate.reply.tokens for candidate in self.candidates)
        return {"prompt_tokens": len(self.prompt.ids), "completion_tokens": generated}


@dataclass
class Predictor:
    config: PredictorConfig
    engine: InferenceEngine
    tokenizer: ModelTokenizer
    window: int  # the maximum prompt length: max_input_tokens, unless the model's context is too short for that
    reward: RewardScorer | None = None
    # Encodes and decodes a text with the model's tokenizer.json as it was saved.
    round_trip: Callable[[str], Awaitable[str | None]] | None = None
    # True if the engine is another process, which keeps the queue and has a life of its own.
    shares_engine: bool = False
    # Returns the seconds for which a shared engine has not answered.
    engine_silence: Callable[[], float] = lambda: 0

    def __post_init__(self) -> None:
        self.latency = LatencyEstimator()
        self._engine_slots = nullcontext() if self.shares_engine else asyncio.Semaphore(self.engine.concurrency)
        self._formatting = make_formatting(self.config.formatter, self.tokenizer)
        reward = self.reward
        self._reward_formatting = make_formatting(self.config.reward_formatter, reward.tokenizer) if reward else None

    def close(self) -> None:
        for formatting in filter(None, (self._formatting, self._reward_formatting)):
            formatting.close()

    async def predict(
        self,
        instances: Sequence[Instance],
        params: GenerationParams,
        options: RequestOptions | None = None,
        on_text: TextCallback | None = None,
    ) -> list[Prediction]:
        """Predicts a reply for each instance. All are formatted first, so that an invalid one wastes no generation.

        `on_text` streams the text so far, and is called only if there is one instance with one candidate.
        """
        on_text = on_text if len(instances) * GenerationRequest([], params).num_candidates == 1 else None
        options = options or RequestOptions()
        self._validate_ids("stop_token_ids", options.stop_token_ids)
        prompts = await asyncio.to_thread(lambda: [self._format(each, options) for each in instances])
        if options.echo and (options.top_logprobs or 0) * sum(len(prompt.ids) for prompt, _ in prompts) > _MAX_LOGPROBS:
            raise RefusedError(f"With echo, logprobs times the prompts' tokens may be at most {_MAX_LOGPROBS:,}.")
        tasks = []
        for instance, (prompt, reasoning) in zip(instances, prompts, strict=True):
            request = GenerationRequest(
                prompt.ids, params, options.ignore_eos, reasoning, on_text, options.top_logprobs, options.stop_token_ids
            )
            request = replace(request, needs_mean_logprob=options.reports_logprob or not self.reward)
            reward_context = prompt.text.string if isinstance(instance, list) else instance
            tasks.append(asyncio.ensure_future(self._predict(reward_context, prompt, request, options.echo)))
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def score_text(self, text: str, top_logprobs: int = 0, as_saved: bool = False) -> dict[str, Any]:
        """Returns the body of a `:score` response for the end of `text` that fits the window."""
        passage, kept = await asyncio.to_thread(text_passage, text, self.tokenizer, self.window)
        if top_logprobs * len(passage.scored_positions) > _MAX_LOGPROBS:
            raise RefusedError(f"top_logprobs times the text's tokens may be at most {_MAX_LOGPROBS:,}.")
        decoded = ReplyParser(self.tokenizer, (), ()).parse(passage.ids).text
        summary: dict[str, Any] = {"tokens": len(passage.ids), "characters": len(kept), "decoded": decoded}
        async with self._engine_slot():
            if as_saved and self.round_trip:
                summary["decoded_as_saved"] = await self.round_trip(kept)
            if not top_logprobs:
                return await score_passages(self.engine, [passage]) | summary
            logprobs = await self.engine.prompt_top_logprobs(passage.ids, top_logprobs)
        finite = [{token: value for token, value in position.items() if math.isfinite(value)} for position in logprobs]
        return summary | {"ids": passage.ids, "top_logprobs": finite}

    async def score_conversations(self, conversations: Sequence[Conversation], own_template: bool) -> dict[str, Any]:
        """Scores the bot's messages. `own_template` uses the model's chat template in place of the formatter."""
        passages = await asyncio.to_thread(self._passages, conversations, own_template)
        is_unused = bool(self.tokenizer.chat_template) and not self.config.formatter.chat_template
        async with self._engine_slot():
            return await score_passages(self.engine, passages) | {"unused_chat_template": is_unused}

    def _passages(self, conversations: Sequence[Conversation], own_template: bool) -> list[ScoredPassage]:
        if not own_template or self.config.formatter.chat_template:
            return [bot_passage(conversation, self._formatting, self.window) for conversation in conversations]
        with closing(make_formatting(Formatter(chat_template=True), self.tokenizer)) as formatting:
            return [bot_passage(conversation, formatting, self.window) for conversation in conversations]

    @asynccontextmanager
    async def _engine_slot(self) -> AsyncIterator[float]:
        """Holds one of the engine's concurrency slots, and yields the seconds spent waiting for it."""
        started = time.perf_counter()
        async with self._engine_slots:
            yield time.perf_counter() - started

    def _format(self, instance: Instance, options: RequestOptions) -> tuple[Prompt, ReasoningParser | None]:
        if isinstance(instance, Conversation):
            prompt = self._formatting.prompt(instance, self.window, options.chat_template_kwargs or {})
            reasoning = self._formatting.reasoning_parser(prompt, instance)
        else:
            prompt, reasoning = self._raw_prompt(instance, options.add_special_tokens), None
            if options.echo and len(prompt.text if isinstance(instance, str) else prompt.ids) < len(instance):
                raise RefusedError(
                    f"With echo a prompt cannot be truncated, and this one has more than {self.window:,} tokens. "
                    "Shorten it, or raise the submission's max_input_tokens."
                )
        if not prompt.ids:
            raise RefusedError("The prompt is empty, so the model has nothing to continue.")
        return prompt, reasoning

    def _raw_prompt(self, prompt: str | list[int], add_special_tokens: bool) -> Prompt:
        if isinstance(prompt, str):
            tokenizer = self.tokenizer if add_special_tokens else self.tokenizer.without_special_tokens()
            return truncate_left(TaggedText.trusted(prompt), tokenizer, self.window)
        self._validate_ids("The prompt", ids := prompt[-self.window :])
        return Prompt(TaggedText.trusted(self.tokenizer.decode(ids)), ids)

    def _validate_ids(self, subject: str, ids: Sequence[int]) -> None:
        if (largest := max(ids, default=0)) >= self.tokenizer.size:
            raise RefusedError(f"{subject} has the token id {largest}, but the largest is {self.tokenizer.size - 1}.")

    async def _predict(
        self, instance: Conversation | str, prompt: Prompt, request: GenerationRequest, echo: bool
    ) -> Prediction:
        async with self._engine_slot() as waited:
            started, logprobs = time.perf_counter(), []
            if echo and request.top_logprobs is not None:
                logprobs = await self.engine.prompt_top_logprobs(prompt.ids, request.top_logprobs)
            echo_seconds = time.perf_counter() - started if logprobs else 0.0
            generation = await self.engine.generate(request)
        started = time.perf_counter()
        scored = await self._score(instance, generation.candidates)
        reward_seconds = time.perf_counter() - started if self.reward else 0.0
        # An empty reply ranks last, whatever its score.
        ranked = sorted(scored, key=lambda one: (bool(one.reply.text.strip()), one.score), reverse=True)
        longest = max(scored, key=lambda one: one.reply.tokens).reply
        prefill, decode = echo_seconds + generation.prefill_seconds, generation.decode_seconds
        self.latency.record(prefill + reward_seconds, decode, longest.tokens, longest.stopped)
        seconds = {
            "queue": waited + generation.queue_seconds,
            "prefill": prefill,
            "decode": decode,
            "reward": reward_seconds,
        }
        return Prediction(prompt, ranked, generation.cached_tokens, seconds, logprobs)

    async def _score(self, instance: Conversation | str, candidates: list[Candidate]) -> list[Candidate]:
        if self.reward is None:
            return [replace(one, score=one.mean_logprob or 0.0) for one in candidates]
        # Equal candidates are scored once.
        texts = list(dict.fromkeys(one.reply.text for one in candidates))
        prompts = await asyncio.to_thread(self._reward_prompts, instance, texts)
        inputs = {text: prompt.text.string for text, prompt in zip(texts, prompts, strict=True)}
        scores = dict(zip(texts, await self.reward.score_rows([prompt.ids for prompt in prompts]), strict=True))
        return [replace(one, score=scores[one.reply.text], reward_input=inputs[one.reply.text]) for one in candidates]

    def _reward_prompts(self, instance: Conversation | str, texts: list[str]) -> list[Prompt]:
        reward = self.reward
        assert reward and self._reward_formatting
        window = max(self.config.generation_params.reward_max_token_input, reward.tokenizer.num_surrounding_tokens + 1)
        window = min(window, reward.context or window)
        if not isinstance(instance, str):
            return self._reward_formatting.reward_inputs(instance, texts, window)
        prefix = TaggedText.trusted(instance)
        return [truncate_left(prefix + TaggedText.untrusted(text), reward.tokenizer, window) for text in texts]
