"""The end-of-text tokens that an artifact names."""

from serving.checkpoint import Checkpoint, read_json
from serving.tokenizer import ModelTokenizer


def named_end_tokens(checkpoint: Checkpoint, tokenizer: ModelTokenizer) -> frozenset[int]:
    """Collect the ids from every file, since fine-tunes often change only one. Some may have no embedding."""
    name = tokenizer.named_tokens.get("eos_token")
    named = [tokenizer.token_id(name)] if name else []
    for settings in (checkpoint.config, read_json(checkpoint.folder / "generation_config.json")):
        value = settings.get("eos_token_id")
        named += value if isinstance(value, list) else [value]
    return frozenset(token for token in named if type(token) is int)


def end_tokens(checkpoint: Checkpoint, tokenizer: ModelTokenizer) -> frozenset[int]:
    """Return those that the model can generate."""
    size = checkpoint.config.get("vocab_size", float("inf"))
    return frozenset(token for token in named_end_tokens(checkpoint, tokenizer) if 0 <= token < size)
