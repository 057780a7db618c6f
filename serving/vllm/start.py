"""Starts vLLM on loopback with a command line that fits this machine, or connects to a running server."""

import asyncio
import os
import secrets
import socket
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from serving.checkpoint import Checkpoint
from serving.hardware import gpu_count
from serving.tokenizer import ModelTokenizer
from serving.vllm.engine import VllmEngine
from serving.vllm.process import VllmProcess
from serving.vllm.server import Server
from submission.errors import SlipwayError
from submission.serving import API_KEY_VARIABLE, CONFIG_VARIABLE, ENGINE_KEY_VARIABLE, PredictorConfig, Vllm

if TYPE_CHECKING:
    from serving.reward import RewardModel

_PRIVATE = ("AWS_", "HF_TOKEN", "PULUMI_", API_KEY_VARIABLE, ENGINE_KEY_VARIABLE, CONFIG_VARIABLE)
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
}
_SMALLEST_SHARE = 0.1


@dataclass(frozen=True)
class Gpus:
    count: int = 0
    # The share of the first one's memory that the reward model needs.
    reward_share: float = 0.0


async def start_vllm(
    config: PredictorConfig,
    checkpoint: Checkpoint,
    tokenizer: ModelTokenizer,
    end_tokens: Collection[int],
    context: int,
    reward: "RewardModel | None",
) -> VllmEngine:
    settings = config.serving.vllm
    if settings.url:
        server = Server(settings.url, os.environ.get(ENGINE_KEY_VARIABLE))
    else:
        gpus = await asyncio.to_thread(_gpus, config, reward)
        port, key = _free_port(), secrets.token_urlsafe()
        process = VllmProcess(command(settings, checkpoint.folder, context, port, gpus), environment(os.environ, key))
        server = Server(f"http://127.0.0.1:{port}", key, process)
    try:
        await server.connect(settings.model, settings.start_seconds)
    except BaseException:
        await server.close()
        raise
    return VllmEngine(server, tokenizer, end_tokens, settings.concurrency)


def command(settings: Vllm, folder: Path, context: int, port: int, gpus: Gpus) -> list[str]:
    python = Path(settings.python or sys.executable).expanduser()
    words = [str(python.absolute() if len(python.parts) > 1 else python), "-m", "vllm.entrypoints.openai.api_server"]
    words += ["--model", str(folder.absolute()), "--served-model-name", "model", "--host", "127.0.0.1"]
    words += ["--port", str(port), "--max-model-len", str(context), "--generation-config", "vllm"]
    words += ["--enable-prefix-caching", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    if not gpus.count:
        return [*words, "--dtype", "float32", "--enforce-eager", *settings.arguments]
    share = settings.gpu_memory_share - gpus.reward_share
    if share < _SMALLEST_SHARE:
        raise SlipwayError(
            f"The reward model needs {gpus.reward_share:.0%} of a GPU's memory, which leaves vLLM too little. "
            "Lower best_of or reward_max_token_input, or use a larger GPU."
        )
    words += ["--tensor-parallel-size", str(gpus.count), "--gpu-memory-utilization", f"{share:.3f}"]
    return [*words, *settings.arguments]


def environment(inherited: Mapping[str, str], key: str) -> dict[str, str]:
    """vLLM gets none of the predictor's secrets, and a key of its own, so that nothing else on the machine uses it."""
    kept = {name: value for name, value in inherited.items() if not name.startswith(_PRIVATE)}
    # On a CPU it would otherwise claim most of the machine's memory. On a GPU this has no effect.
    return {**_DEFAULTS, "VLLM_CPU_KVCACHE_SPACE": "2", **kept, "VLLM_API_KEY": key}


def _gpus(config: PredictorConfig, reward: "RewardModel | None") -> Gpus:
    count, params = gpu_count(), config.generation_params
    return Gpus(count, reward.gpu_share(params.best_of, params.reward_max_token_input) if count and reward else 0.0)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port
