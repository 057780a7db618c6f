"""Other tools' names for Slipway's settings. Ignoring such a field would deploy something that was not meant."""

import re

_SYNONYMS = {
    r"(\w+_)?quant(s|i[sz]\w+)?(_\w+)?|(\w+_)?(dtype|precision|bits)|load_in_\dbit|fp8|int[48]|awq|gptq": "profile",
    r"reward_(model_)?base(_model\w*)?": "reward_base_repo, for a reward model that is a LoRA",
    r"(model_)?sub_?(folder|dir(ectory)?)": "model_subfolder",
    r"(\w+_)?base(_model\w*)?": "base_repo, for a LoRA",
    r"(\w+_)?(adapter|q?lora|peft)s?(_\w+)?": "model_repo, which takes a LoRA, with base_repo for its base",
    r"(hf_|pretrained_)?(model|repo)(_(id|path|url|uri|name_or_path))?|checkpoint": "model_repo",
    r"(model_)?(commit|branch)": "model_revision",
    r"reward(_model)?(_(id|path|repo))?": "reward_repo",
    r"(sampling|generation|gen)(_(config|kwargs|args|parameters|params|settings))?": "generation_params",
    r"prompt_format|templates?": "formatter",
    r"max_(new_|completion_)?tokens|n(um)?_predict": "generation_params.max_output_tokens",
    r"min_(new_tokens|length)": "generation_params.min_tokens",
    r"max_(model_len|seq_len(gth)?|context\w*)|context_(length|size|window)": "generation_params.max_input_tokens",
    r"stop(s|_(words|sequences|strings|tokens))?|stopping_strings": "generation_params.stopping_words",
    r"rep(eat)?_pen(alty)?": "generation_params.repetition_penalty",
    r"n|num_return_sequences": "generation_params.best_of",
}


def suggest_setting(key: str) -> str | None:
    """Returns the path of the setting that `key` is a synonym for, perhaps followed by a comma and a hint."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[- ]", "_", key[:100]).lower()
    return next((setting for pattern, setting in _SYNONYMS.items() if re.fullmatch(pattern, name)), None)
