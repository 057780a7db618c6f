"""The embedded engine's startup, which chooses the fastest decoder that can run a model on this machine."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from quantize.architectures.embedded_engine import shared_context
from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.embedded.decoder import Decoder
from serving.engines.embedded.engine import EmbeddedEngine
from serving.engines.embedded.llama_shape import LlamaShape
from serving.engines.end_tokens import end_tokens
from serving.engines.hardware import gpu_count, has_cpu_kernels, usable_cores
from serving.engines.time_slicer import TimeSlicer
from serving.tokenizer import ModelTokenizer
from submission.settings.engines import EngineConfig
from submission.settings.serving import EmbeddedSettings


async def start_embedded(
    config: EngineConfig,
    checkpoint: ArtifactCheckpoint,
    pending_tokenizer: Awaitable[ModelTokenizer],
    slicer: TimeSlicer,
) -> EmbeddedEngine[Any]:
    """Loads the weights while the tokenizer is still loading."""
    settings = config.serving.embedded
    opening = asyncio.to_thread(open_decoder, settings, checkpoint, config.context)
    tokenizer, decoder = await asyncio.gather(pending_tokenizer, opening)
    cache_bytes = settings.prefix_cache_mib * 2**20
    return EmbeddedEngine(decoder, tokenizer, end_tokens(checkpoint, tokenizer), cache_bytes, slicer)


def open_decoder(settings: EmbeddedSettings, checkpoint: ArtifactCheckpoint, context: int) -> Decoder[Any]:
    threads = settings.threads or usable_cores()
    shape = LlamaShape.from_config(checkpoint.config, context)
    if shape and settings.kernels and has_cpu_kernels() and not gpu_count():
        from serving.engines.embedded.native_decoder import NativeDecoder

        return NativeDecoder(checkpoint, shape, context, threads)
    # TorchDecoder shares one prompt's cache among candidates, which it cannot do beyond this many tokens.
    if context > shared_context(checkpoint.config):
        from serving.engines.embedded.batch_decoder import BatchDecoder

        return BatchDecoder(checkpoint, threads)
    from serving.engines.embedded.torch_decoder import TorchDecoder

    return TorchDecoder(checkpoint, threads)
