"""What a request asks of the predictor. The server needs these before the predictor's slow imports."""

from dataclasses import dataclass

from submission.prompts.prompt import Conversation

# A chat, or a finished prompt as text or as token ids.
Instance = Conversation | str | list[int]
# At one place in a text, the log-probabilities of its token and of the likeliest ones.
Place = dict[int, float]
# What vLLM and OpenAI report in place of minus infinity.
IMPOSSIBLE = -9999.0


@dataclass(frozen=True)
class Details:
    """What only OpenAI's routes can ask for."""

    # How many of the likeliest tokens to name at each place. None: no log-probabilities.
    likeliest: int | None = None
    # The prompt is given back too, so it must not be cut.
    echo: bool = False
    # These end a reply as an end-of-text token does.
    stop_token_ids: tuple[int, ...] = ()
    # Whether a prompt that is given as text gets the tokenizer's BOS.
    add_special_tokens: bool = True
