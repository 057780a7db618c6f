"""A script for vLLM's Python that reads a JSON line naming an artifact, and writes its log-probabilities.

Each is loaded in a fork of this process, since importing vLLM takes far longer than loading a tiny model.
"""

import importlib
import json
import os
import signal
import sys
import traceback
from unittest.mock import MagicMock

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
output = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

# Stand-ins. Qwen 3.5's text model imports its vision tower's processors, and they need torchvision.
for name in ("image_processing_qwen2_vl", "video_processing_qwen2_vl"):
    sys.modules[f"transformers.models.qwen2_vl.{name}"] = MagicMock()
sys.modules["transformers.models.qwen3_vl.video_processing_qwen3_vl"] = MagicMock()

import vllm.v1.worker.cpu_worker  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

LLM, SamplingParams = vllm.LLM, vllm.SamplingParams
registry._run_in_subprocess = lambda inspect: inspect()
for name in (
    *("model_executor.models.llama", "model_executor.models.transformers", "v1.worker.cpu_model_runner"),
    *("model_executor.layers.quantization.compressed_tensors.compressed_tensors", "v1.engine.core"),
):
    importlib.import_module(f"vllm.{name}")
importlib.import_module("vllm.model_executor.layers.quantization").get_quantization_config("compressed-tensors")


def logprobs(folder, ids, options):
    sizes = {"max_model_len": 256, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.05}
    plain = {"dtype": "float32", "enforce_eager": True, "distributed_executor_backend": "uni"}
    model = LLM(folder, **sizes | plain | options)
    [done] = model.generate({"prompt_token_ids": ids}, SamplingParams(max_tokens=2, prompt_logprobs=0), use_tqdm=False)
    values = [by_token[token].logprob for by_token, token in zip(done.prompt_logprobs[1:], ids[1:], strict=True)]
    return {"logprobs": values, "blocks": model.llm_engine.vllm_config.cache_config.num_gpu_blocks}


for line in sys.stdin:
    if child := os.fork():
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"error": f"ended with status {status}"}), file=output, flush=True)
        continue
    signal.alarm(300)
    try:
        outcome = logprobs(**json.loads(line))
    except Exception as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        outcome = {"error": f"{error!r} at {frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"}
    print(json.dumps(outcome), file=output, flush=True)
    os._exit(0)
