"""The submissions that the gate's defaults are calibrated on: healthy ones, and ones damaged in a known way."""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from benchmarks.common import LARGE, MEDIUM, SMALL
from submission.spec import Spec

GPT2 = "distilbert/distilgpt2"
EXAMPLE = yaml.safe_load((Path(__file__).parents[1] / "examples/smollm2.yaml").read_text())
CHATML = EXAMPLE["formatter"] | {"memory_template": "<|im_start|>system\n{memory}<|im_end|>\n"}
OWN_TEMPLATE = {"chat_template": True}

Damage = Callable[[Path], None]


@dataclass(frozen=True)
class Case:
    name: str
    repo: str = SMALL
    profile: str = "w8a16"
    formatter: dict = field(default_factory=lambda: EXAMPLE["formatter"])
    sampling: dict = field(default_factory=lambda: EXAMPLE["generation_params"])
    # A function that edits a copy of the checkpoint.
    damage: Damage | None = None

    @property
    def spec(self) -> Spec:
        return Spec(model_repo=self.repo, formatter=self.formatter, generation_params=self.sampling)


def edit_json(name: str, change: Callable[[dict], object]) -> Damage:
    def damage(folder: Path) -> None:
        change(document := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(document))

    return damage


def edit_config(**settings: object) -> Damage:
    return edit_json("config.json", lambda config: config.update(settings))


def edit_tokenizer(change: Callable[[dict], object]) -> Damage:
    """Edits tokenizer.json, and selects a class that loads it as it is: transformers rebuilds a GPT2Tokenizer."""
    plain = edit_json("tokenizer_config.json", lambda config: config.update(tokenizer_class="PreTrainedTokenizerFast"))
    return combine(edit_json("tokenizer.json", change), plain)


def combine(*damages: Damage) -> Damage:
    def damage(folder: Path) -> None:
        for each in damages:
            each(folder)

    return damage


def edit_tensors(change: Callable[[dict], dict]) -> Damage:
    def damage(folder: Path) -> None:
        torch.manual_seed(0)
        tensors = change(load_file(path := folder / "model.safetensors"))
        tensors = {name: tensor.bfloat16().contiguous().clone() for name, tensor in tensors.items()}
        path.unlink()
        save_file(tensors, path, {"format": "pt"})

    return damage


def layer_index(name: str) -> int | None:
    return int(name.split(".")[2]) if ".layers." in name else None


def map_weights(change: Callable, part: str = "proj", layers: range | None = None) -> Damage:
    def is_selected(name: str) -> bool:
        return part in name and (layers is None or layer_index(name) in layers)

    return edit_tensors(lambda all_: {name: change(w.float()) if is_selected(name) else w for name, w in all_.items()})


def set_layers(*order: int) -> Damage:
    def change(tensors: dict) -> dict:
        return {name: w for name, w in tensors.items() if layer_index(name) is None} | {
            name.replace(f".{old}.", f".{new}."): w
            for new, old in enumerate(order)
            for name, w in tensors.items()
            if layer_index(name) == old
        }

    return combine(edit_tensors(change), edit_config(num_hidden_layers=len(order)))


def swap_tensors(one: str, other: str) -> Damage:
    def partner(name: str) -> str:
        return name.replace(one, other) if one in name else name.replace(other, one)

    return edit_tensors(lambda tensors: {name: tensors[partner(name)] for name in tensors})


def rounded(bits: int) -> Callable:
    def change(weight: torch.Tensor) -> torch.Tensor:
        step = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        return (weight / step).round() * step

    return change


def noisy(share: float) -> Callable:
    return lambda weight: weight + share * weight.std() * torch.randn_like(weight)


def shuffled(weight: torch.Tensor) -> torch.Tensor:
    return weight[torch.randperm(len(weight))]


def interleaved(weight: torch.Tensor) -> torch.Tensor:
    """Reorders each attention head's rows as GGUF stores them."""
    return weight.reshape(-1, 2, 32, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def make_untrained(folder: Path) -> None:
    """Makes a random model with so few tokens that its perplexity stays under 100."""
    letters = [
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        *(string.ascii_letters + string.digits + " \n.,'\"!?:;-()/#"),
    ]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(letters[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    combine(
        set_layers(0, 1),
        edit_config(vocab_size=len(letters)),
        map_weights(lambda w: w[: len(letters)], "embed_tokens"),
        map_weights(lambda w: 0.005 * torch.randn_like(w) if w.ndim == 2 else torch.ones_like(w), "weight"),
    )(folder)


def shift_token_ids(tokenizer: dict) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    first, count = 17, len(vocabulary) - 17  # after the special tokens
    vocabulary.update({token: first + (n - first + 1) % count for token, n in vocabulary.items() if n >= first})


def params(**settings: object) -> dict:
    return EXAMPLE["generation_params"] | settings


def turns(user: str, bot: str, end: str) -> dict:
    return {
        "memory_template": f"{user}{{memory}}{end}",
        "prompt_template": f"{user}{{prompt}}{end}",
        "user_template": f"{user}{{message}}{end}",
        "bot_template": f"{bot}{{message}}{end}",
        "response_template": bot,
    }


LLAMA_3 = turns(*(f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ("user", "assistant")), "<|eot_id|>")
ALPACA = turns("### Instruction:\n", "### Response:\n", "\n\n")
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}

DAMAGED = [
    Case("layers 12 to 20 zeroed", damage=map_weights(torch.zeros_like, "weight", range(12, 21))),
    Case("layers 12 to 22 in reverse order", damage=set_layers(*range(12), *range(22, 11, -1), *range(23, 30))),
    Case("`decoder: null`", damage=edit_json("tokenizer.json", lambda file: file.update(decoder=None))),
    Case("untrained, with 80 characters as tokens", damage=make_untrained),
    Case("temperature 2, top_k 0, best_of 1", sampling=params(temperature=2, top_k=0, best_of=1)),
    Case("layers 14 to 19 zeroed", damage=map_weights(torch.zeros_like, "weight", range(14, 20))),
    Case("the last 4 layers missing", damage=set_layers(*range(26))),
    Case("every other layer from 12 missing", damage=set_layers(*range(12), *range(12, 30, 2), 29)),
    Case("layers 16 to 19 five times", damage=set_layers(*range(16), *[*range(16, 20)] * 5, *range(20, 30))),
    Case("layer 0's rows shuffled", damage=map_weights(shuffled, layers=range(1))),
    Case("layers 17 and 18's rows shuffled", damage=map_weights(shuffled, layers=range(17, 19))),
    Case("attention zeroed from layer 18", damage=map_weights(torch.zeros_like, "o_proj", range(18, 30))),
    Case("noise of 30% on every weight", damage=map_weights(noisy(0.3))),
    Case("noise of 100% on layers 14 to 18", damage=map_weights(noisy(1), layers=range(14, 19))),
    Case("every weight times 0.8", damage=map_weights(lambda w: 0.8 * w)),
    Case("MLPs times 1.5", damage=map_weights(lambda w: 1.5 * w, "mlp")),
    Case("rounded to 3 bits", damage=map_weights(rounded(3))),
    Case("the smaller half of the weights pruned", damage=map_weights(lambda w: w * (w.abs() > w.abs().median()))),
    Case("q and k in GGUF's order", damage=combine(*(map_weights(interleaved, f"{x}_proj") for x in "qk"))),
    Case("gate_proj and up_proj swapped", damage=swap_tensors("gate_proj", "up_proj")),
    Case("1 added to the norms, as for Gemma", damage=map_weights(lambda w: w + 1, "norm")),
    Case("the last norm halved", damage=map_weights(lambda w: w / 2, "model.norm")),
    Case("embeddings moved by a row", damage=map_weights(lambda w: w.roll(1, 0), "embed_tokens")),
    Case("`rope_theta: 100`", damage=edit_config(rope_theta=100)),
    Case("`hidden_act: relu`", damage=edit_config(hidden_act="relu")),
    Case("`rms_norm_eps: 0.1`", damage=edit_config(rms_norm_eps=0.1)),
    Case("`decoder: null`, in a plain tokenizer", damage=edit_tokenizer(lambda file: file.update(decoder=None))),
    Case("another family's decoder", damage=edit_tokenizer(lambda file: file.update(decoder=_METASPACE))),
    Case("no merges", damage=edit_tokenizer(lambda file: file["model"].update(merges=[]))),
    Case("spaces dropped", damage=edit_tokenizer(lambda file: file.update(pre_tokenizer={"type": "Whitespace"}))),
    Case("text lowercased", damage=edit_tokenizer(lambda file: file.update(normalizer={"type": "Lowercase"}))),
    Case("token ids off by one", damage=edit_tokenizer(shift_token_ids)),
    Case("temperature 1.5, top_k 0, best_of 1", sampling=params(temperature=1.5, top_k=0, best_of=1)),
    Case("temperature 2, top_k 0, best_of 4", sampling=params(temperature=2, top_k=0)),
    Case("temperature 3, top_k 500", sampling=params(temperature=3, top_k=500)),
    Case("temperature 10, top_k 40", sampling=params(temperature=10)),
    Case("frequency_penalty -2", sampling=params(frequency_penalty=-2)),
    Case("default templates, no stop word", formatter={}, sampling=params(stopping_words=[], max_output_tokens=96)),
    Case("Llama 3's templates", formatter=LLAMA_3, sampling=params(max_output_tokens=96)),
    Case("Alpaca's templates, no stop word", GPT2, formatter=ALPACA, sampling=params(stopping_words=[])),
]

# The formatters and sampling settings of five real submissions.
_REAL_SETTINGS = {
    "A": (CHATML | {"truncate_by_message": False}, {
        "temperature": 0.75, "min_p": 0.1, "max_input_tokens": 512,
        "stopping_words": ["\n", "\n\n", "\nYou:", "[/INST]", "<|im_end|>", "</s>"],
    }),
    "B": (CHATML, {
        "temperature": 0.87, "top_p": 0.81, "presence_penalty": 0.1, "stopping_words": ["\n", "<|"],
        "max_input_tokens": 512, "best_of": 4,
    }),
    "C": (CHATML | {"truncate_by_message": False}, {"temperature": 1.1, "min_p": 0.1}),
    "D": ({}, {"max_input_tokens": 512, "best_of": 16}),
    "E": ({}, {"max_input_tokens": 512, "best_of": 4}),
}  # fmt: skip
_PLAIN_SAMPLING = params(temperature=1, top_k=0, best_of=1)
_SHORT_WINDOW = {"max_input_tokens": 256}

HEALTHY = [
    *(Case(f"135M {profile}", profile=profile) for profile in ("none", "w8a16", "w8a8", "fp8", "w4a16")),
    *(Case(f"135M, settings {key}", formatter=f, sampling=s) for key, (f, s) in _REAL_SETTINGS.items()),
    *(Case(f"135M w4a16, settings {key}", SMALL, "w4a16", *_REAL_SETTINGS[key]) for key in "BE"),
    Case("135M, all defaults", formatter={}, sampling={}),
    Case("135M, own template", formatter=OWN_TEMPLATE, sampling=params(stopping_words=[])),
    Case("135M w4a16, own template", profile="w4a16", formatter=OWN_TEMPLATE, sampling=params(stopping_words=[])),
    Case("135M, greedy", sampling=params(temperature=0)),
    Case("135M, temperature 1, top_k 0, best_of 1", sampling=_PLAIN_SAMPLING),
    Case("135M w4a16, temperature 1, top_k 0, best_of 1", profile="w4a16", formatter={}, sampling=_PLAIN_SAMPLING),
    Case("135M, temperature 1.3, best_of 1", sampling=params(temperature=1.3, best_of=1)),
    Case("135M, penalties of 1", sampling=params(presence_penalty=1, frequency_penalty=1, best_of=1)),
    Case("135M, a window of 64", sampling=params(max_input_tokens=64, max_output_tokens=12)),
    Case("135M, replies of 4 tokens", sampling=params(temperature=1, max_output_tokens=4, best_of=1)),
    Case("360M", MEDIUM),
    Case("360M w8a8, own template", MEDIUM, "w8a8", OWN_TEMPLATE, params(stopping_words=[], best_of=1)),
    Case("360M w4a16, settings E", MEDIUM, "w4a16", *_REAL_SETTINGS["E"]),
    Case("1.7B", LARGE, sampling=params(best_of=2, **_SHORT_WINDOW)),
    Case("1.7B w4a16, default templates", LARGE, "w4a16", {}, _SHORT_WINDOW | {"best_of": 1}),
    Case("distilgpt2", GPT2, "none", {}, _SHORT_WINDOW | {"best_of": 4}),
    Case("distilgpt2, best_of 1", GPT2, "none", {}, _SHORT_WINDOW | {"best_of": 1}),
    Case("distilgpt2, settings B", GPT2, "none", *_REAL_SETTINGS["B"]),
    Case("distilgpt2, top_k 0, best_of 1", GPT2, "none", {}, _SHORT_WINDOW | {"best_of": 1, "top_k": 0}),
]
