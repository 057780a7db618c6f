"""From artifacts on disk to a predictor that has generated text."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from serving.checkpoint import ArrivingCheckpoint, Checkpoint
from serving.end_tokens import end_tokens
from serving.engine import Engine
from serving.following import Following
from serving.gpus import check_gpus
from serving.predictor import Predictor
from serving.tokenizer import ModelTokenizer
from submission.errors import RefusedError
from submission.prompts.prompt import Conversation, Message
from submission.settings.serving import PredictorConfig
from submission.spec import GenerationParams, default_formatter, default_stopping_words

if TYPE_CHECKING:
    from serving.reward import RewardModel

log = logging.getLogger(__name__)

_SMALLEST_WINDOW = 16
_FIRST_PROMPT = "Once upon a time, there was a"
_FIRST_TOKENS = 2


async def load(
    config: PredictorConfig,
    model: Awaitable[Path],
    reward: Awaitable[Path] | None,
    cleanup: AsyncExitStack,
    following: Following | None = None,
) -> Predictor:
    """`model` and `reward` may still be downloading. What must be closed later is pushed onto `cleanup`."""
    await asyncio.to_thread(check_gpus, config.serving)
    # Before the model, so that its imports overlap the downloads, and vLLM is told what it leaves of the GPU.
    reward_model = await _load_reward(reward, config) if reward else None
    folder = asyncio.ensure_future(model)
    # vLLM reads the files itself, and needs them all.
    outline = await asyncio.wrap_future(following.outline) if following and config.serving.engine != "vllm" else None
    checkpoint = ArrivingCheckpoint(following, outline) if following and outline else Checkpoint(await folder)
    window = _window(checkpoint, config.generation_params)
    loading = _load_tokenizer(folder, config)
    context = window + config.generation_params.max_output_tokens
    engine, tokenizer = await _start_engine(config, checkpoint, loading, context, reward_model)
    cleanup.push_async_callback(engine.close)
    config = _with_defaults(config, tokenizer, reward_model)
    predictor = Predictor(config, engine, tokenizer, window, reward_model)
    cleanup.callback(predictor.close)
    await _first_words(predictor)
    return predictor


def _with_defaults(config: PredictorConfig, tokenizer: ModelTokenizer, reward: "RewardModel | None") -> PredictorConfig:
    """Give a predictor that was started by hand a submission's defaults. A stack has resolved its own."""
    if "revision" in config.model_fields_set:
        return config
    templates = {"formatter": tokenizer.chat_template, "reward_formatter": reward and reward.tokenizer.chat_template}
    unset = templates.keys() - config.model_fields_set
    config = config.model_copy(update={key: default_formatter(bool(templates[key])) for key in unset})
    if "stopping_words" in config.generation_params.model_fields_set:
        return config
    params = config.generation_params.model_copy(update={"stopping_words": default_stopping_words(config.formatter)})
    return config.model_copy(update={"generation_params": params})


def _window(checkpoint: Checkpoint, params: GenerationParams) -> int:
    if not checkpoint.context or params.max_input_tokens + params.max_output_tokens <= checkpoint.context:
        return params.max_input_tokens
    window = checkpoint.context - params.max_output_tokens
    if window < _SMALLEST_WINDOW:
        raise RefusedError(
            f"The model takes {checkpoint.context} tokens in all, so max_output_tokens of "
            f"{params.max_output_tokens} leaves no room for a prompt. Lower it."
        )
    log.warning("The model takes %d tokens in all, so prompts are cut to %d.", checkpoint.context, window)
    return window


async def _load_tokenizer(folder: Awaitable[Path], config: PredictorConfig) -> ModelTokenizer:
    return await asyncio.to_thread(ModelTokenizer.load, await folder, templates=config.formatter.templates)


async def _load_reward(folder: Awaitable[Path], config: PredictorConfig) -> "RewardModel":
    def import_class() -> "type[RewardModel]":
        from serving.reward import RewardModel

        return RewardModel

    reward_class = await asyncio.to_thread(import_class)
    return await asyncio.to_thread(
        reward_class, await folder, config.serving.embedded.threads, config.reward_formatter.templates
    )


async def _start_engine(
    config: PredictorConfig,
    checkpoint: Checkpoint,
    loading: Awaitable[ModelTokenizer],
    context: int,
    reward: "RewardModel | None",
) -> tuple[Engine, ModelTokenizer]:
    if config.serving.engine == "vllm":
        from serving.vllm.start import start_vllm

        ends = end_tokens(checkpoint, tokenizer := await loading)
        return await start_vllm(config, checkpoint, tokenizer, ends, context, reward), tokenizer
    from serving.embedded.start import engine_on, open_decoder

    settings = config.serving.embedded
    tokenizer, decoder = await asyncio.gather(loading, asyncio.to_thread(open_decoder, settings, checkpoint, context))
    return engine_on(decoder, settings, tokenizer, end_tokens(checkpoint, tokenizer)), tokenizer


async def _first_words(predictor: Predictor) -> None:
    """Runs the whole path once, the reward model included."""
    params = predictor.config.generation_params
    brief = {"max_output_tokens": min(_FIRST_TOKENS, params.max_output_tokens), "best_of": min(2, params.best_of)}
    chat = Conversation(chat_history=(Message(sender="User", message=_FIRST_PROMPT),))
    instance = chat if predictor.config.formatter.chat_template else _FIRST_PROMPT
    await predictor.predict([instance], params.model_copy(update={**brief, "stopping_words": ()}), ignore_eos=True)
