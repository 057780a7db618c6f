"""Chooses the decoder for an artifact on this machine."""

from collections.abc import Collection
from typing import Any

from quantize.architectures.decoders import shared_context
from serving.checkpoint import Checkpoint
from serving.embedded.decoder import Decoder
from serving.embedded.engine import EmbeddedEngine
from serving.embedded.llama_shape import LlamaShape
from serving.hardware import gpu_count, have_kernels, usable_cores
from serving.tokenizer import ModelTokenizer
from submission.settings.serving import Embedded


def engine_on(
    decoder: Decoder[Any], settings: Embedded, tokenizer: ModelTokenizer, end_tokens: Collection[int]
) -> EmbeddedEngine[Any]:
    return EmbeddedEngine(decoder, tokenizer, end_tokens, settings.prefix_cache_mib * 2**20)


def open_decoder(settings: Embedded, checkpoint: Checkpoint, context: int) -> Decoder[Any]:
    threads = settings.threads or usable_cores()
    shape = LlamaShape.of(checkpoint.config, context)
    if shape and settings.kernels and have_kernels() and not gpu_count():
        from serving.embedded.native_decoder import NativeDecoder

        return NativeDecoder(checkpoint, shape, context, threads)
    if context > shared_context(checkpoint.config):
        from serving.embedded.batch_decoder import BatchDecoder

        return BatchDecoder(checkpoint, threads)
    from serving.embedded.torch_decoder import TorchDecoder

    return TorchDecoder(checkpoint, context, threads)
