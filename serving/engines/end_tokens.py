"""The end-of-text (EOS) token ids of an artifact."""

from serving.artifacts.checkpoint import ArtifactCheckpoint, read_json
from serving.tokenizer import ModelTokenizer


def declared_end_tokens(checkpoint: ArtifactCheckpoint, tokenizer: ModelTokenizer) -> frozenset[int]:
    """Collects the ids from every config file, since fine-tunes often change only one. Some may have no embedding."""
    name = tokenizer.named_tokens.get("eos_token")
    declared = [tokenizer.token_id(name)] if name else []
    for settings in (checkpoint.config, read_json(checkpoint.folder / "generation_config.json")):
        value = settings.get("eos_token_id")
        declared += value if isinstance(value, list) else [value]
    return frozenset(token for token in declared if type(token) is int)


def end_tokens(checkpoint: ArtifactCheckpoint, tokenizer: ModelTokenizer) -> frozenset[int]:
    """Returns the declared end-of-text ids that the model can generate."""
    size = checkpoint.config.get("vocab_size", float("inf"))
    return frozenset(token for token in declared_end_tokens(checkpoint, tokenizer) if 0 <= token < size)
