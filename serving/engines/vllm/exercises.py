"""Requests that an engine sends to its own vLLM: to warm it up, and to prove that its weights can be swapped."""

import math
from itertools import product
from statistics import fmean, pstdev
from typing import Any

from serving.engines.base import Caller, GenerationRequest
from serving.engines.vllm.engine import VllmEngine
from submission.spec import GenerationParams

_PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "stopping_words": ()}
# vLLM compiles a kernel of its sampler when a request first needs it.
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {},
    {"top_k": 40},
    {"top_p": 0.9},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 1, "temperature": 0.7, "min_tokens": 1},
    {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
)
# On a GPU, small batches take other kernels than large ones, and Triton has a version for multiples of 16.
_GPU_CANDIDATES = (1, 9, 16)
_PROMPT_TOKENS = 48
# Rounding may move a log-probability by this share of their spread. A stale matrix moves them far more.
_TOLERANCE = 0.05


def _prompt(context: int, vocabulary: int) -> list[int]:
    return [(7 * position**2 + 3) % vocabulary for position in range(max(1, min(_PROMPT_TOKENS, context - 4)))]


async def warm_up(engine: VllmEngine, context: int, vocabulary: int, on_gpu: bool) -> None:
    """Makes each kind of request once, so that no user's request waits for a compiler."""
    prompt = _prompt(context, vocabulary)
    plain = _PLAIN | {"max_output_tokens": min(2, context - len(prompt))}
    for sampling, count in product(_SAMPLINGS, _GPU_CANDIDATES if on_gpu else (2,)):
        settings = plain | sampling | {"best_of": count} | ({} if engine.supports_min_tokens else {"min_tokens": 0})
        await engine.generate(GenerationRequest(prompt[:2], GenerationParams(**settings), ignore_eos=not sampling))
    greedy = GenerationParams(**plain | {"temperature": 0.0})
    await engine.generate(GenerationRequest(prompt, greedy, needs_mean_logprob=False))
    await engine.prompt_top_logprobs(prompt[:3], 5)
    await engine.prompt_logprobs(prompt[:3])


async def probe(engine: VllmEngine, context: int, vocabulary: int) -> list[float]:
    """Returns log-probabilities that depend on every weight: a prompt's, and last the mean of a few decoded tokens'."""
    prompt, caller = _prompt(context, vocabulary), Caller("probe")
    params = GenerationParams(**_PLAIN | {"temperature": 0.0, "max_output_tokens": min(3, context - len(prompt))})
    result = await engine.generate(GenerationRequest(prompt, params, ignore_eos=True, caller=caller))
    return [*await engine.prompt_logprobs(prompt, caller), result.candidates[0].mean_logprob or 0.0]


def probes_agree(first: list[float], second: list[float]) -> bool:
    if not all(map(math.isfinite, [*first, *second])):
        return False
    differences = [abs(one - other) for one, other in zip(first, second, strict=True)]
    return max(fmean(differences), differences[-1]) <= _TOLERANCE * pstdev(first)
