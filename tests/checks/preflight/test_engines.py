"""The models that each engine can load, and the memory that they take."""

import json

import pytest

from checks.preflight import check_submission
from serving.engines.embedded.batch_decoder import BatchDecoder
from submission.errors import RefusedError
from submission.platform import Platform
from tests.checks.preflight.test_findings import cluster, spec
from tests.serving.predictors import needs_kernels
from tests.support.checkpoints import edited_json, generated_checkpoint
from tests.support.families import tiny_family
from tests.support.reference import decoder_for


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("openai-gpt", {}, "vLLM cannot load a OpenAIGPTLMHeadModel"),
        ("gemma2", {"tie_word_embeddings": False}, "ties the head of a gemma2"),
        ("qwen2", {"head_dim": 64}, r"head_dim of a qwen2 to be .*\(32\), and config.json gives 64"),
    ],
)
def test_what_vllm_cannot_load_is_refused_only_where_it_would_serve(tmp_path, accepted, family, settings, message):
    facts = accepted(tiny_family(tmp_path, family, **settings))[0]
    with pytest.raises(RefusedError, match=message):
        check_submission(spec(), cluster(), facts, None)
    assert check_submission(spec(), Platform(), facts, None).memory_bytes
    assert check_submission(spec(), cluster(serving={"engine": "embedded"}), facts, None).memory_bytes


def test_an_operator_can_list_what_a_later_vllm_has(tmp_path, accepted):
    serving = {"engine": "vllm", "vllm": {"architectures": ["OpenAIGPTLMHeadModel"]}}
    assert check_submission(
        spec(), cluster(serving=serving), accepted(tiny_family(tmp_path, "openai-gpt"))[0], None
    ).serving_class


@needs_kernels
@pytest.mark.parametrize("rope", [None, {"type": "yarn", "factor": 4.0}], ids=["native", "torch"])
def test_the_estimate_is_for_the_decoder_that_the_predictor_chooses(tmp_path, accepted, rope):
    with edited_json(generated_checkpoint(tmp_path, layers=2) / "config.json") as config:
        config["rope_scaling"] = rope
    facts, artifact = accepted(tmp_path)
    a_weight = check_submission(spec(), Platform(), facts, None).weights_bytes / facts.parameters
    assert (round(a_weight), decoder_for(artifact).description.split()[0]) == ((4, "torch") if rope else (1, "native"))


@pytest.mark.parametrize("family", ["olmo2", "cohere2", "deepseek_v3", "qwen3_5_text"])
def test_the_caches_estimate_is_what_transformers_holds(tmp_path, accepted, family):
    facts, artifact = accepted(tiny_family(tmp_path, family))
    decoder = decoder_for(artifact)
    assert isinstance(decoder, BatchDecoder)
    decoder.prefill(memory := decoder.new_cache(None, 0, 200), 0, [5] * 200, "last")
    values = (value for layer in memory.cache.layers for value in vars(layer).values())
    tensors = [each for value in values for each in (value.values() if isinstance(value, dict) else [value])]
    held = sum(tensor.nbytes for tensor in tensors if hasattr(tensor, "nbytes"))
    # The prompt, and one candidate's copy of it.
    estimate = check_submission(
        spec(best_of=1, max_input_tokens=180, max_output_tokens=4), Platform(), facts, None
    ).cache_bytes
    assert estimate == pytest.approx(2 * held, rel=0.03)


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"a": "x" * 2**20}), "at most 1,048,576"), ('{"a":' * 500 + "1" + "}" * 500, "nested too deeply")],
    ids=["large", "deep"],
)
def test_an_absurd_config_is_refused(llama, accepted, text, message):
    (llama / "config.json").write_text(text)
    with pytest.raises(RefusedError, match=message):
        accepted(llama)
