"""Checks of a tokenizer's vocabulary against the model's embeddings."""

from collections.abc import Collection

from tokenizers import Tokenizer

from quantize.architectures.config import ModelConfig
from quantize.architectures.families import SCORED_AT_EOS
from quantize.checkpoint import Checkpoint
from quantize.formats.tensors import brief, brief_list
from quantize.formats.tokenizer_files import RESIZE_ADVICE
from quantize.introspection.tokenizer_info import TokenizerInfo
from submission.errors import RefusedError


def check_scorable(config: ModelConfig, ids: Collection[int], writer: str) -> None:
    """Raises if a classifier scores at an end-of-text token that `ids` lack. `writer` says where `ids` came from."""
    end = config.document.get("eos_token_id")
    ends = end if isinstance(end, list) else [end]
    if config.role == "reward" and config.model_type in SCORED_AT_EOS and end is not None and not set(ends) & set(ids):
        raise RefusedError(
            f"{config.label}: a {config.architecture} scores a text at its end-of-text token (id {brief(end)}), which "
            f"{writer} does not add. Upload the tokenizer that the model was trained with."
        )


def validate_vocabulary(checkpoint: Checkpoint, loaded: TokenizerInfo) -> tuple[list[str], list[str]]:
    """Returns the tokens that have an embedding, and notes on the rest. Raises if ordinary text can yield the rest."""
    name, rows = checkpoint.embedding

    def refusal(token: str, index: int, use: str) -> RefusedError:
        return RefusedError(
            f"{checkpoint.config.label}: its tokenizer {use} {brief(token)} (id {index:,}), but {name} has only "
            f"{rows:,} rows, so that token has no embedding. {RESIZE_ADVICE}"
        )

    for index, token in loaded.framing:
        if index >= rows:
            raise refusal(token, index, "adds to every text the token")
    check_scorable(checkpoint.config, [index for index, _ in loaded.framing], "its tokenizer")
    tokenizer = Tokenizer.from_str(loaded.backend)
    ids: dict[str, int] = tokenizer.get_vocab()
    added = tokenizer.get_added_tokens_decoder()
    unembedded = sorted((index, token) for token, index in ids.items() if index >= rows)
    for index, token in unembedded:
        if index not in added or index in loaded.sampled:
            raise refusal(token, index, "reads ordinary text as the token")
    names = brief_list([token for _, token in unembedded])
    notes = [f"No embedding exists for {names}, which will be read as plain text."] if unembedded else []
    return [token for token, index in ids.items() if index < rows], notes
