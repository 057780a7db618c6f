"""A predictor's startup: it loads its own engine or joins a shared one, and warms up."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from serving.datatypes import Instance, RequestOptions
from serving.engines.base import RewardScorer
from serving.predictor.best_of_n import Predictor
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.settings.engines import NO_ADAPTERS, EngineConfig
from submission.settings.serving import PredictorConfig
from submission.spec import GenerationParams, default_formatter, default_stopping_words

if TYPE_CHECKING:
    from serving.artifacts.downloads import Download
    from serving.engines.vllm.compile_cache import CompileCache
    from serving.predictor.engine_client import Adapter, EngineClient

log = logging.getLogger(__name__)

_MIN_PROMPT_TOKENS = 16
_WARMUP_PROMPT = "Once upon a time, there was a"
_WARMUP_TOKENS = 2


async def load_predictor(
    config: PredictorConfig,
    model: "Download",
    reward: "Download | None",
    cleanup: AsyncExitStack,
    compiled: "CompileCache | None" = None,
) -> Predictor:
    """Returns a ready predictor with its own engine. The artifacts may still be downloading."""
    from serving.artifacts.tokenizer_files import load_tokenizer, round_trip_as_saved
    from serving.engines.loader import EngineLoader
    from serving.phases import StartupRecord

    async def tokenizer_when_downloaded() -> ModelTokenizer:
        return await asyncio.to_thread(load_tokenizer, await model.folder, templates=config.formatter.templates)

    async def round_trip(text: str) -> str | None:
        return await asyncio.to_thread(round_trip_as_saved, await model.folder, text)

    loader, record, params = EngineLoader(config.serving, compiled), StartupRecord(), config.generation_params
    cleanup.push_async_callback(loader.close)
    engine_config = EngineConfig(
        best_of=params.best_of,
        reward_batch_tokens=params.best_of * params.reward_max_token_input,
        reward_row_tokens=params.reward_max_token_input,
        sharing=NO_ADAPTERS,
        serving=config.serving,
    )
    await loader.load_reward(
        reward.folder if reward else None, engine_config, record, config.reward_formatter.templates
    )
    checkpoint = await loader.open_checkpoint(model)
    window = _prompt_window(checkpoint.context, params)
    engine_config = engine_config.model_copy(update={"context": window + params.max_output_tokens})
    loading = asyncio.ensure_future(tokenizer_when_downloaded())
    engine, tokenizer = await loader.load(engine_config, checkpoint, loading, record), await loading
    config = _with_defaults(config, tokenizer, loader.reward)
    return await _warmed_up(Predictor(config, engine, tokenizer, window, loader.reward, round_trip), cleanup)


async def join_engine(
    config: PredictorConfig, client: "EngineClient", adapter: "Awaitable[Adapter] | None", cleanup: AsyncExitStack
) -> Predictor:
    """Returns a ready predictor that calls a shared engine. It imports neither numpy nor torch."""
    from serving.predictor.engine_client import RemoteReward

    cleanup.push_async_callback(client.close)
    client.adapter = await adapter if adapter else None
    models, reward = await client.connect(), None
    changes = config.tokenizer_changes.model_dump(exclude_none=True, exclude={"end_tokens"})
    tokenizer = ModelTokenizer.from_description(
        replace(models.tokenizer, **changes), templates=config.formatter.templates
    )
    if models.reward_tokenizer:
        templates = config.reward_formatter.templates
        reward_tokenizer = ModelTokenizer.from_description(
            models.reward_tokenizer, add_closing_tokens=True, templates=templates
        )
        reward = RemoteReward(client, reward_tokenizer, models.reward_context)
    config = _with_defaults(config, tokenizer, reward)
    window = _prompt_window(models.context, config.generation_params)
    predictor = Predictor(
        config,
        client,
        tokenizer,
        window,
        reward,
        client.round_trip,
        shares_engine=True,
        engine_silence=lambda: client.silent_seconds,
    )
    return await _warmed_up(predictor, cleanup)


def _with_defaults(config: PredictorConfig, tokenizer: ModelTokenizer, reward: RewardScorer | None) -> PredictorConfig:
    """Fills in the formatters and stop words that depend on the model, for a predictor that was started by hand."""
    if "revision" in config.model_fields_set:  # a Pulumi stack started it, and has already chosen them
        return config
    templates = {"formatter": tokenizer.chat_template, "reward_formatter": reward and reward.tokenizer.chat_template}
    unset = templates.keys() - config.model_fields_set
    config = config.model_copy(update={key: default_formatter(bool(templates[key])) for key in unset})
    if "stopping_words" in config.generation_params.model_fields_set:
        return config
    params = config.generation_params.model_copy(update={"stopping_words": default_stopping_words(config.formatter)})
    return config.model_copy(update={"generation_params": params})


def _prompt_window(context: int | None, params: GenerationParams) -> int:
    """Returns the maximum prompt length: max_input_tokens, reduced if the model's context is too short."""
    if not context or params.max_input_tokens + params.max_output_tokens <= context:
        return params.max_input_tokens
    window = context - params.max_output_tokens
    if window < _MIN_PROMPT_TOKENS:
        raise RefusedError(
            f"The model takes {context} tokens in all, so max_output_tokens of "
            f"{params.max_output_tokens} leaves no room for a prompt. Lower max_output_tokens."
        )
    log.warning("The model takes %d tokens in all, so prompts are cut to %d.", context, window)
    return window


async def _warmed_up(predictor: Predictor, cleanup: AsyncExitStack) -> Predictor:
    """Runs one short prediction from end to end, including the reward model."""
    cleanup.callback(predictor.close)
    params = predictor.config.generation_params
    brief = {"max_output_tokens": min(_WARMUP_TOKENS, params.max_output_tokens), "best_of": min(2, params.best_of)}
    chat = Conversation(chat_history=(HistoryMessage(sender="User", message=_WARMUP_PROMPT),))
    instance: Instance = chat if predictor.config.formatter.chat_template else _WARMUP_PROMPT
    if predictor.shares_engine:  # the engine is warm and others are waiting for it, so one token proves the path
        instance, brief = [0], {"max_output_tokens": 1, "best_of": 1}
    params = params.model_copy(update={**brief, "stopping_words": ()})
    await predictor.predict([instance], params, RequestOptions(ignore_eos=True))
    return predictor
