"""Chat templates in the styles of the well-known families, written for these tests, with their special tokens."""

_SPLIT_SYSTEM = """
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join(' ') -%}
"""
_ALTERNATE = """
{%- for turn in turns if turn.role != ['user', 'assistant'][turns.index(turn) % 2] -%}
{{- raise_exception('user and assistant must take turns') -}}
{%- endfor -%}
"""

CHATML = r"""
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe helpful.<|im_end|>\n' }}{% endif -%}
{%- for turn in messages %}{{ '<|im_start|>%s\n%s<|im_end|>\n' % (turn.role, turn.content) }}{% endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif -%}
"""
THINKING = CHATML + r"{%- if add_generation_prompt and enable_thinking is false %}{{ '<think></think>\n' }}{% endif -%}"
LLAMA_3 = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro -%}
{{- bos_token -}}
{%- for turn in messages %}{{ header(turn.role) ~ turn.content | trim ~ '<|eot_id|>' }}{% endfor -%}
{{- header('assistant') if add_generation_prompt -}}
"""
# The system message joins the last user turn.
MISTRAL = (
    _SPLIT_SYSTEM
    + _ALTERNATE
    + r"""{{- bos_token -}}
{%- for turn in turns -%}
{%- set lead = system ~ '\n\n' if system and loop.last else '' -%}
{%- if turn.role == 'user' %}{{ '[INST] ' ~ lead ~ turn.content ~ '[/INST]' }}
{%- else %}{{ ' ' ~ turn.content ~ eos_token }}{% endif -%}
{%- endfor -%}"""
)
LLAMA_2 = (
    _SPLIT_SYSTEM
    + r"""
{%- for turn in turns -%}
{%- set lead = '<<SYS>>\n' ~ system ~ '\n<</SYS>>\n\n' if system and loop.first else '' -%}
{%- if turn.role == 'user' %}{{ bos_token ~ '[INST] ' ~ lead ~ turn.content ~ ' [/INST]' }}
{%- else %}{{ ' ' ~ turn.content ~ ' ' ~ eos_token }}{% endif -%}
{%- endfor -%}"""
)
# The system message joins the first user turn.
GEMMA_3 = (
    _SPLIT_SYSTEM
    + _ALTERNATE
    + r"""{{- bos_token -}}
{%- for turn in turns -%}
{{- '<start_of_turn>' ~ turn.role | replace('assistant', 'model') ~ '\n' -}}
{{- system ~ '\n\n' if system and loop.first }}{{ turn.content ~ '<end_of_turn>\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\n' if add_generation_prompt -}}"""
)
GEMMA_2 = "{%- if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif -%}" + GEMMA_3
# A chat that asks for no reply ends in the end-of-text token.
PHI_3 = r"""
{%- for turn in messages %}{{ '<|' ~ turn.role ~ '|>\n' ~ turn.content ~ '<|end|>\n' }}{% endfor -%}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token -}}
"""
# Drops the system message, and opens the reply after every user turn.
EARLY_PHI_3 = r"""
{%- for turn in messages if turn.role != 'system' -%}
{%- if turn.role == 'user' %}{{ '<|user|>\n' ~ turn.content ~ '<|end|>\n<|assistant|>\n' }}
{%- else %}{% generation %}{{ turn.content ~ '<|end|>\n' }}{% endgeneration %}{% endif -%}
{%- endfor -%}
"""
PLAIN = r"""
{%- for turn in messages %}{{ '### ' ~ turn.role | title ~ ':\n' ~ turn.content ~ '\n\n' }}{% endfor -%}
{{- '### Assistant:\n' if add_generation_prompt -}}
"""

SENTENCEPIECE = {"bos_token": "<s>", "eos_token": "</s>"}
FAMILIES = {
    "chatml": (CHATML, {"eos_token": "<|im_end|>"}),
    "thinking": (THINKING, {"eos_token": "<|im_end|>"}),
    "llama-3": (LLAMA_3, {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}),
    "llama-2": (LLAMA_2, SENTENCEPIECE),
    "mistral": (MISTRAL, SENTENCEPIECE),
    "gemma-2": (GEMMA_2, {"bos_token": "<bos>", "eos_token": "<eos>"}),
    "gemma-3": (GEMMA_3, {"bos_token": "<bos>", "eos_token": "<eos>"}),
    "phi-3": (PHI_3, {"eos_token": "<|endoftext|>"}),
    "early-phi-3": (EARLY_PHI_3, {"eos_token": "<|endoftext|>"}),
    "plain": (PLAIN, {}),
}
