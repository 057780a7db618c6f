"""The startup sequence that loads the reward model, tokenizer and engine, and warms up a predictor."""

import asyncio
import importlib
import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from serving.artifacts.checkpoint import ArtifactCheckpoint, DownloadingCheckpoint
from serving.artifacts.shard_downloader import ShardDownloader
from serving.datatypes import RequestOptions
from serving.engines.base import InferenceEngine
from serving.engines.gpu_check import check_gpus
from serving.predictor.best_of_n import Predictor
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, HistoryMessage
from submission.settings.serving import PredictorConfig
from submission.spec import GenerationParams, default_formatter, default_stopping_words

if TYPE_CHECKING:
    from serving.engines.reward import RewardModel

log = logging.getLogger(__name__)

_MIN_PROMPT_TOKENS = 16
_WARMUP_PROMPT = "Once upon a time, there was a"
_WARMUP_TOKENS = 2


async def load_predictor(
    config: PredictorConfig,
    model: Awaitable[Path],
    reward: Awaitable[Path] | None,
    cleanup: AsyncExitStack,
    downloader: ShardDownloader | None = None,
) -> Predictor:
    """Returns a ready predictor. `model` and `reward` may still be downloading. `cleanup` closes what was opened."""
    await asyncio.to_thread(check_gpus, config.serving)
    # The reward model loads first: its imports overlap the downloads, and vLLM must know how much GPU memory it leaves.
    reward_model = await _load_reward(reward, config) if reward else None
    folder = asyncio.ensure_future(model)
    # vLLM reads the files itself, and needs them all.
    outline = await asyncio.wrap_future(downloader.outline) if downloader and config.serving.engine != "vllm" else None
    downloading = DownloadingCheckpoint(downloader, outline) if downloader and outline else None
    checkpoint = downloading or ArtifactCheckpoint(await folder)
    window = _prompt_window(checkpoint, config.generation_params)
    context = window + config.generation_params.max_output_tokens
    loading = _load_tokenizer(folder, config)
    if config.serving.engine == "vllm":
        from serving.engines.vllm.launcher import start_vllm

        tokenizer = await loading
        engine: InferenceEngine = await start_vllm(config, checkpoint, tokenizer, context, reward_model)
    else:
        from serving.engines.embedded.factory import start_embedded

        engine, tokenizer = await start_embedded(config.serving.embedded, checkpoint, loading, context)
    cleanup.push_async_callback(engine.close)
    config = _with_defaults(config, tokenizer, reward_model)
    predictor = Predictor(config, engine, tokenizer, window, reward_model)
    cleanup.callback(predictor.close)
    await _warm_up(predictor)
    return predictor


def _with_defaults(config: PredictorConfig, tokenizer: ModelTokenizer, reward: "RewardModel | None") -> PredictorConfig:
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


def _prompt_window(checkpoint: ArtifactCheckpoint, params: GenerationParams) -> int:
    """Returns the maximum prompt length: max_input_tokens, reduced if the model's context is too short."""
    if not checkpoint.context or params.max_input_tokens + params.max_output_tokens <= checkpoint.context:
        return params.max_input_tokens
    window = checkpoint.context - params.max_output_tokens
    if window < _MIN_PROMPT_TOKENS:
        raise RefusedError(
            f"The model takes {checkpoint.context} tokens in all, so max_output_tokens of "
            f"{params.max_output_tokens} leaves no room for a prompt. Lower max_output_tokens."
        )
    log.warning("The model takes %d tokens in all, so prompts are cut to %d.", checkpoint.context, window)
    return window


async def _load_tokenizer(folder: Awaitable[Path], config: PredictorConfig) -> ModelTokenizer:
    return await asyncio.to_thread(ModelTokenizer.load, await folder, templates=config.formatter.templates)


async def _load_reward(folder: Awaitable[Path], config: PredictorConfig) -> "RewardModel":
    module = await asyncio.to_thread(importlib.import_module, "serving.engines.reward")  # torch is slow to import
    threads, templates = config.serving.embedded.threads, config.reward_formatter.templates
    model: RewardModel = await asyncio.to_thread(module.RewardModel, await folder, threads, templates)
    return model


async def _warm_up(predictor: Predictor) -> None:
    """Runs one short prediction from end to end, including the reward model."""
    params = predictor.config.generation_params
    brief = {"max_output_tokens": min(_WARMUP_TOKENS, params.max_output_tokens), "best_of": min(2, params.best_of)}
    chat = Conversation(chat_history=(HistoryMessage(sender="User", message=_WARMUP_PROMPT),))
    instance = chat if predictor.config.formatter.chat_template else _WARMUP_PROMPT
    params = params.model_copy(update={**brief, "stopping_words": ()})
    await predictor.predict([instance], params, RequestOptions(ignore_eos=True))
