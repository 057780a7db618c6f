"""Preflight's checks of windows, templates and memory."""

import pytest

from checks.preflight import check_submission, inspect_model, resolve_commit, summary_lines
from checks.preflight.control_tokens import known_control_tokens
from quantize.build import build
from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.engines.embedded.llama_shape import LlamaShape
from submission.errors import RefusedError
from submission.facts import ModelFacts
from submission.platform import Limits, Platform
from submission.spec import Spec
from tests.cluster.rig.bench import make_plan
from tests.support.checkpoints import edited_json, tiny_checkpoint

GIB = 2**30
CHATML = {"user_template": "<|im_start|>user\n{message}<|im_end|>\n"}


def llama(billions=8.0, **changes):
    """Llama 3 8B under w8a16, or one like it of another size."""
    parameters = int(billions * 1e9)
    sizes = {"parameters": parameters, "source_bytes": 2 * parameters, "artifact_bytes": int(1.13 * parameters)}
    shape = {"context": 8192, "layers": 32, "heads": 32, "kv_heads": 8, "head_size": 128, "vocabulary": 128256}
    names = {"commit": "1a2b3c4" + "0" * 33, "architecture": "LlamaForCausalLM", "control_tokens": ("<|eot_id|>",)}
    return ModelFacts(**sizes | shape | names | changes)


def cluster(**settings):
    return Platform(
        target="kubernetes", namespace="n", image="i", models_bucket="mmm", rewards_bucket="rrr", **settings
    )


def spec(formatter=None, **params):
    return Spec(model_repo="acme/m", formatter=formatter or {}, generation_params=params)


@pytest.fixture
def machine(monkeypatch):
    def set_up(gib, kernels):
        monkeypatch.setattr("checks.preflight.memory.machine_memory", lambda: gib * GIB)
        monkeypatch.setattr("checks.preflight.memory.has_native_kernels", lambda: kernels)

    return set_up


def test_the_window_may_fill_the_context_but_not_pass_it():
    assert check_submission(spec(max_input_tokens=960), cluster(), llama(context=1024), None).serving_class == "small"
    with pytest.raises(RefusedError, match=r"\(961\).*\(64\).*context of 1,024 .* to 960 or less"):
        check_submission(spec(max_input_tokens=961), cluster(), llama(context=1024), None)


def test_all_problems_come_at_once():
    with pytest.raises(RefusedError, match=r"(?s)3 problems.*max_input_tokens.*reward_max_token_input.*GiB"):
        check_submission(spec(), cluster(), llama(400, context=512), llama(0.1, context=128))


def test_the_cache_holds_one_prompt_and_each_candidates_reply():
    a_token = 2 * 32 * 8 * 128 * 2
    findings = check_submission(spec(best_of=16, max_input_tokens=2048, max_output_tokens=48), cluster(), llama(), None)
    assert findings.cache_bytes == a_token * (2048 + 16 * 64)
    assert findings.memory_bytes > findings.weights_bytes + findings.cache_bytes


@pytest.mark.parametrize(
    ("billions", "chosen"), [(8, "small"), (22, "medium"), (47, "large"), (70, "large-2"), (141, "large-4")]
)
def test_the_smallest_class_that_fits_is_chosen(billions, chosen):
    backwards = cluster(serving_classes=cluster().serving_classes[::-1])
    assert check_submission(spec(), backwards, llama(billions), None).serving_class == chosen


def test_the_reward_model_and_best_of_count_too():
    assert check_submission(spec(), cluster(), llama(16), None).serving_class == "small"
    assert check_submission(spec(), cluster(), llama(16), llama(3)).serving_class == "medium"
    assert (
        check_submission(spec(best_of=64, max_output_tokens=512), cluster(), llama(16), None).serving_class == "medium"
    )


def test_heads_must_split_across_the_gpus():
    with pytest.raises(RefusedError, match=r"large-4 has the memory .* 42 attention heads .* 4 GPUs\. .* with 3 GPUs"):
        check_submission(spec(), cluster(), llama(141, heads=42, kv_heads=6), None)
    with pytest.raises(RefusedError, match="a serving class with one GPU"):
        check_submission(
            spec(), cluster(serving_classes=[{"name": "two", "gpus": 2}]), llama(1, heads=9, kv_heads=3), None
        )


def test_the_embedded_engine_uses_one_gpu_and_widens_the_weights():
    embedded = cluster(serving={"engine": "embedded"})
    assert check_submission(spec(), embedded, llama(16), None).serving_class == "medium"
    with pytest.raises(RefusedError, match=r"offers 79\.0 GiB"):
        check_submission(spec(), embedded, llama(47), None)


def test_this_machine_holds_weights_as_its_engine_does(machine):
    machine(16, kernels=True)
    assert check_submission(spec(), Platform(), llama(unquantized_parameters=10**9), None).weights_bytes == 9 * 10**9
    for platform, model in (
        (Platform(serving={"embedded": {"kernels": False}}), llama()),
        (Platform(), llama(architecture="Gemma2ForCausalLM")),
    ):
        with pytest.raises(RefusedError, match=r"weights 29\.8 GiB.* this machine has 16\.0 GiB\. Use a smaller model"):
            check_submission(spec(), platform, model, None)
    machine(16, kernels=False)
    with pytest.raises(RefusedError, match=r"weights 29\.8 GiB"):
        check_submission(spec(), Platform(), llama(), None)


@pytest.mark.parametrize(
    ("architecture", "config", "native"),
    [
        ("qwen2", {}, True),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, False),
        ("mistral", {"sliding_window": 128}, True),
        ("mistral", {"sliding_window": 127}, False),
        ("llama", {"hidden_act": "gelu"}, False),
        ("gemma2", {}, False),
    ],
)
def test_the_kernels_are_counted_on_just_where_the_predictor_uses_them(machine, tmp_path, architecture, config, native):
    machine(16, kernels=True)
    source = str(tiny_checkpoint(tmp_path / "source", architecture))
    with edited_json(tmp_path / "source" / "config.json") as document:
        document |= config
    options = {"profile": "w8a16", "role": "model", "limits": Limits(), "token": None, "cache": tmp_path / "cache"}
    facts = inspect_model(source, resolve_commit(source, "main", None), **options)
    weights = check_submission(spec(max_input_tokens=96, max_output_tokens=32), Platform(), facts, None).weights_bytes
    assert (weights < 4 * facts.parameters) == native
    build(source, str(tmp_path / "artifact"))
    assert bool(LlamaShape.from_config(ArtifactCheckpoint(tmp_path / "artifact").config, 128)) == native


def test_where_only_the_cache_is_too_much_the_remedy_says_so(machine):
    machine(12, kernels=True)
    with pytest.raises(RefusedError, match="Lower best_of"):
        check_submission(spec(best_of=64, max_output_tokens=512), Platform(), llama(), None)


def test_an_engine_elsewhere_takes_none_of_this_machine(machine):
    machine(2, kernels=False)
    remote = Platform(serving={"engine": "vllm", "vllm": {"url": "http://127.0.0.1:8000"}})
    assert check_submission(spec(), remote, llama(70), None).weights_bytes == 0


def test_control_tokens_that_the_tokenizer_lacks_get_a_warning():
    (warning,) = check_submission(spec(CHATML), cluster(), llama(), None).warnings
    assert warning.startswith(
        "formatter uses <|im_start|>, <|im_end|>, which the model's tokenizer lacks (it has <|eot"
    )
    assert not check_submission(
        spec(CHATML), cluster(), llama(control_tokens=("<|im_end|>", "<|im_start|>")), None
    ).warnings
    assert not check_submission(spec(stopping_words=["</s>"]), cluster(), llama(), None).warnings


def test_the_reward_models_templates_and_notes_are_judged_too():
    submission = Spec(model_repo="acme/m", reward_formatter=CHATML)
    note, warning = check_submission(submission, cluster(), llama(), llama(0.1, notes=("x is left out.",))).warnings
    assert note == "The reward model: x is left out." and warning.startswith("reward_formatter uses <|im_start|>")


def test_few_tokens_are_kept_in_the_facts():
    spare = [f"<|reserved_special_token_{number}|>" for number in range(250)]
    assert known_control_tokens(["the", "<|eot_id|>", *spare], "<|im_end|>") == ("<|eot_id|>", "<|im_end|>")
    assert known_control_tokens([f"<|{number}|>" for number in range(500)], "") is None


def test_the_description():
    model, reward = llama(), llama(0.124, architecture="GPT2ForSequenceClassification")
    plan = make_plan(cluster(), reward_repo="acme/reward")
    parts = {
        each.role: each.model_copy(update={"facts": f}) for each, f in zip(plan.artifacts, (model, reward), strict=True)
    }
    lines = summary_lines(
        plan.model_copy(update={**parts, "findings": check_submission(spec(), cluster(), model, reward)})
    )
    assert (
        lines[0]
        == "Model: LlamaForCausalLM at 1a2b3c4, 8.0B parameters; 16.0 GB of bfloat16 make an artifact of 9.0 GB"
    )
    assert "124M parameters" in lines[1]
    assert lines[2:4] == [
        'Prompt: the five default templates; stop words "\\n"',
        "Reward prompt: the five default templates",
    ]
    assert lines[4] == "Serving memory: about 11.6 GiB (weights 8.9 GiB, KV cache 208 MiB), in serving class small"
