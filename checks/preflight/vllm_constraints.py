"""The constraints that vLLM puts on a model's shape, to load it on a given number of GPUs.

Most of its kernels pad what does not fill their tiles, or fall back to others, so only the MoE kernel has a rule here.
"""

from quantize.architectures.vllm import EXPERTS_FOR_EACH_GPU
from submission.facts import ModelFacts
from submission.spec import Profile

_VOCABULARY_PADDING = 64
_EXPERT_TILE = 128


def tensor_parallel_problem(model: ModelFacts, gpus: int) -> str | None:
    """Returns the reason, if tensor parallelism cannot split the model across that many GPUs."""
    if gpus <= 1:
        return None
    across = f"cannot be split across {gpus} GPUs"
    if model.heads % gpus or (model.kv_heads % gpus and gpus % model.kv_heads):
        return f"its {model.heads} attention heads ({model.kv_heads} for keys) {across}"
    if (padded := model.vocabulary + -model.vocabulary % _VOCABULARY_PADDING) % gpus:
        return f"its vocabulary, which vLLM pads to {padded:,} tokens, {across}"
    if model.architecture.startswith(EXPERTS_FOR_EACH_GPU) and 0 < model.experts < gpus:
        return f"its {model.experts} experts {across}"
    for split in model.splits:
        if split.columns % (gpus * split.group):
            whole = f" in whole groups of {split.group}" if split.group > 1 else ""
            return f"the {split.columns:,} columns of its {split.layer} {across}{whole}"
    return None


def kernel_problem(model: ModelFacts, profile: Profile) -> str | None:
    """Returns the reason, if no GPU kernel can run the model. Only Marlin, which never pads, runs per-row int8 MoE."""
    stored = model.prequantized or profile
    if model.experts and stored in ("w8a16", "w8a8") and model.hidden_size % _EXPERT_TILE:
        return (
            f"its experts need a hidden_size that is a multiple of {_EXPERT_TILE} under {stored}, "
            f"and it has {model.hidden_size:,}"
        )
    return None


def without_quantization_groups(model: ModelFacts) -> ModelFacts:
    """Returns the facts as they would be under a profile that has no quantization groups."""
    return model.model_copy(update={"splits": tuple(split.model_copy(update={"group": 1}) for split in model.splits)})
