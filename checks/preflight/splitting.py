"""What vLLM demands of a model's shape, to load it on a number of GPUs.

Its kernels pad what does not fill their tiles, or give way to others, so only the experts' kernel has a rule here.
"""

from quantize.architectures.vllm import EXPERTS_FOR_EACH_GPU
from submission.facts import ModelFacts
from submission.spec import Profile

_VOCABULARY_PADDING = 64
_EXPERT_TILE = 128


def obstacle(model: ModelFacts, gpus: int) -> str | None:
    """Why tensor parallelism cannot split it."""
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


def kernel_obstacle(model: ModelFacts, profile: Profile) -> str | None:
    """Why no GPU can run it. Only Marlin takes int8 experts with a scale a row, and it does not pad their width."""
    stored = model.prequantized or profile
    if model.experts and stored in ("w8a16", "w8a8") and model.hidden_size % _EXPERT_TILE:
        return (
            f"its experts need a hidden_size that is a multiple of {_EXPERT_TILE} under {stored}, "
            f"and it has {model.hidden_size:,}"
        )
    return None


def without_groups(model: ModelFacts) -> ModelFacts:
    """The same shape, under a profile that packs no columns together."""
    return model.model_copy(update={"splits": tuple(split.model_copy(update={"group": 1}) for split in model.splits)})
