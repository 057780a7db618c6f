"""Fields of OpenAI and vLLM requests that would change the answer and that the predictor does not support.

Each is listed with its neutral values, which clients send routinely and which are accepted. `null` is always neutral.
"""

from collections.abc import Mapping
from typing import Any

NeutralValues = Mapping[str, tuple[Any, ...]]

_EMPTY: tuple[Any, ...] = ("", [], {}, False)

COMMON: NeutralValues = {
    # Constraints on what is generated. vLLM had the guided_ ones before structured_outputs.
    **dict.fromkeys(("logit_bias", "allowed_token_ids", "bad_words", "logits_processors"), _EMPTY),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), _EMPTY),
    "structured_outputs": _EMPTY,
    "response_format": ({}, {"type": "text"}),
    # Other ways to decode.
    **dict.fromkeys(("use_beam_search", "repetition_detection", "watermarking", "vllm_xargs"), _EMPTY),
    "length_penalty": (1,),
    "thinking_token_budget": (-1,),
    # Other ways to build the prompt. One that is too long is always truncated from the left.
    **dict.fromkeys(("suffix", "prompt_embeds", "kv_transfer_params", "ec_transfer_params"), _EMPTY),
    "truncate_prompt_tokens": (-1,),
    "truncation_side": ("left",),
    # Extra contents of the response.
    **dict.fromkeys(("include_stop_str_in_output", "return_token_ids", "return_tokens_as_token_ids"), _EMPTY),
    **dict.fromkeys(("logprob_token_ids", "top_logprobs", "return_prompt_text", "audio"), _EMPTY),
    "skip_special_tokens": (True,),
    "prompt_logprobs": (),
}
CHAT: NeutralValues = {
    **COMMON,
    **dict.fromkeys(("logprobs", "echo", "add_special_tokens", "chat_template", "documents"), _EMPTY),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
    "web_search_options": (),
    "moderation": (),
}
# At the top level of `:predict`, beside `instances`. The fields added here work only on OpenAI's routes.
PREDICT: NeutralValues = {
    **CHAT,
    **dict.fromkeys(("stream", "stop_token_ids", "continue_final_message", "tools", "functions"), _EMPTY),
    **dict.fromkeys(("max_completion_tokens", "reasoning_effort"), ()),
    "add_generation_prompt": (True,),
    "n": (1,),
}
MESSAGE: NeutralValues = dict.fromkeys(
    # The last two are other providers' ways to ask for continue_final_message.
    ("tool_calls", "function_call", "tools", "audio", "refusal", "task", "prefix", "partial"),
    _EMPTY,
)


def refuse_unsupported(data: Mapping[str, Any], neutral: NeutralValues, *others: str) -> None:
    """Raises if `data` gives a field a value that is not neutral. `others` are more unsupported features to report."""
    fields = [key for key, values in neutral.items() if data.get(key) is not None and data[key] not in values]
    if names := [*fields, *others]:
        raise ValueError(f"this server does not support {', '.join(names)}")
