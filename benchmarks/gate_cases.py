"""The submissions that the gate's defaults are set against: sound ones, and ones damaged in a known way."""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from submission.spec import Spec

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GPT2 = "distilbert/distilgpt2"
EXAMPLE = yaml.safe_load((Path(__file__).parents[1] / "examples/smollm2.yaml").read_text())
CHATML = EXAMPLE["formatter"] | {"memory_template": "<|im_start|>system\n{memory}<|im_end|>\n"}
OWN = {"chat_template": True}

Damage = Callable[[Path], None]


@dataclass(frozen=True)
class Case:
    name: str
    repo: str = SMALL
    profile: str = "w8a16"
    formatter: dict = field(default_factory=lambda: EXAMPLE["formatter"])
    sampling: dict = field(default_factory=lambda: EXAMPLE["generation_params"])
    # Changes a copy of the checkpoint.
    damage: Damage | None = None

    @property
    def spec(self) -> Spec:
        return Spec(model_repo=self.repo, formatter=self.formatter, generation_params=self.sampling)


def edited(name: str, change: Callable[[dict], object]) -> Damage:
    def damage(folder: Path) -> None:
        change(document := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(document))

    return damage


def configured(**settings: object) -> Damage:
    return edited("config.json", lambda config: config.update(settings))


def tokenized(change: Callable[[dict], object]) -> Damage:
    """transformers rebuilds most of a GPT2Tokenizer, so this names the class that takes the file as it is."""
    plain = edited("tokenizer_config.json", lambda config: config.update(tokenizer_class="PreTrainedTokenizerFast"))
    return together(edited("tokenizer.json", change), plain)


def together(*damages: Damage) -> Damage:
    def damage(folder: Path) -> None:
        for each in damages:
            each(folder)

    return damage


def rewritten(change: Callable[[dict], dict]) -> Damage:
    def damage(folder: Path) -> None:
        torch.manual_seed(0)
        tensors = change(load_file(path := folder / "model.safetensors"))
        tensors = {name: tensor.bfloat16().contiguous().clone() for name, tensor in tensors.items()}
        path.unlink()
        save_file(tensors, path, {"format": "pt"})

    return damage


def layer_of(name: str) -> int | None:
    return int(name.split(".")[2]) if ".layers." in name else None


def changed(change: Callable, part: str = "proj", layers: range | None = None) -> Damage:
    def is_hit(name: str) -> bool:
        return part in name and (layers is None or layer_of(name) in layers)

    return rewritten(lambda all_: {name: change(w.float()) if is_hit(name) else w for name, w in all_.items()})


def restacked(*order: int) -> Damage:
    def change(tensors: dict) -> dict:
        return {name: w for name, w in tensors.items() if layer_of(name) is None} | {
            name.replace(f".{old}.", f".{new}."): w
            for new, old in enumerate(order)
            for name, w in tensors.items()
            if layer_of(name) == old
        }

    return together(rewritten(change), configured(num_hidden_layers=len(order)))


def swapped(one: str, other: str) -> Damage:
    def partner(name: str) -> str:
        return name.replace(one, other) if one in name else name.replace(other, one)

    return rewritten(lambda tensors: {name: tensors[partner(name)] for name in tensors})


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
    """The order in which GGUF keeps a head's rows."""
    return weight.reshape(-1, 2, 32, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def untrained(folder: Path) -> None:
    """So few tokens keep the perplexity under 100, however bad the model is."""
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
    together(
        restacked(0, 1),
        configured(vocab_size=len(letters)),
        changed(lambda w: w[: len(letters)], "embed_tokens"),
        changed(lambda w: 0.005 * torch.randn_like(w) if w.ndim == 2 else torch.ones_like(w), "weight"),
    )(folder)


def renumbered(tokenizer: dict) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    first, count = 17, len(vocabulary) - 17  # after the special tokens
    vocabulary.update({token: first + (n - first + 1) % count for token, n in vocabulary.items() if n >= first})


def sampled(**settings: object) -> dict:
    return EXAMPLE["generation_params"] | settings


def wrapped(user: str, bot: str, end: str) -> dict:
    return {
        "memory_template": f"{user}{{memory}}{end}",
        "prompt_template": f"{user}{{prompt}}{end}",
        "user_template": f"{user}{{message}}{end}",
        "bot_template": f"{bot}{{message}}{end}",
        "response_template": bot,
    }


LLAMA_3 = wrapped(*(f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ("user", "assistant")), "<|eot_id|>")
ALPACA = wrapped("### Instruction:\n", "### Response:\n", "\n\n")
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}

DAMAGED = [
    Case("layers 12 to 20 zeroed", damage=changed(torch.zeros_like, "weight", range(12, 21))),
    Case("layers 12 to 22 in reverse order", damage=restacked(*range(12), *range(22, 11, -1), *range(23, 30))),
    Case("`decoder: null`", damage=edited("tokenizer.json", lambda file: file.update(decoder=None))),
    Case("untrained, with 80 characters as tokens", damage=untrained),
    Case("temperature 2, top_k 0, best_of 1", sampling=sampled(temperature=2, top_k=0, best_of=1)),
    Case("layers 14 to 19 zeroed", damage=changed(torch.zeros_like, "weight", range(14, 20))),
    Case("the last 4 layers missing", damage=restacked(*range(26))),
    Case("every other layer from 12 missing", damage=restacked(*range(12), *range(12, 30, 2), 29)),
    Case("layers 16 to 19 five times", damage=restacked(*range(16), *[*range(16, 20)] * 5, *range(20, 30))),
    Case("layer 0's rows shuffled", damage=changed(shuffled, layers=range(1))),
    Case("layers 17 and 18's rows shuffled", damage=changed(shuffled, layers=range(17, 19))),
    Case("attention zeroed from layer 18", damage=changed(torch.zeros_like, "o_proj", range(18, 30))),
    Case("noise of 30% on every weight", damage=changed(noisy(0.3))),
    Case("noise of 100% on layers 14 to 18", damage=changed(noisy(1), layers=range(14, 19))),
    Case("every weight times 0.8", damage=changed(lambda w: 0.8 * w)),
    Case("MLPs times 1.5", damage=changed(lambda w: 1.5 * w, "mlp")),
    Case("rounded to 3 bits", damage=changed(rounded(3))),
    Case("the smaller half of the weights pruned", damage=changed(lambda w: w * (w.abs() > w.abs().median()))),
    Case("q and k in GGUF's order", damage=together(changed(interleaved, "q_proj"), changed(interleaved, "k_proj"))),
    Case("gate_proj and up_proj swapped", damage=swapped("gate_proj", "up_proj")),
    Case("1 added to the norms, as for Gemma", damage=changed(lambda w: w + 1, "norm")),
    Case("the last norm halved", damage=changed(lambda w: w / 2, "model.norm")),
    Case("embeddings moved by a row", damage=changed(lambda w: w.roll(1, 0), "embed_tokens")),
    Case("`rope_theta: 100`", damage=configured(rope_theta=100)),
    Case("`hidden_act: relu`", damage=configured(hidden_act="relu")),
    Case("`rms_norm_eps: 0.1`", damage=configured(rms_norm_eps=0.1)),
    Case("`decoder: null`, in a plain tokenizer", damage=tokenized(lambda file: file.update(decoder=None))),
    Case("another family's decoder", damage=tokenized(lambda file: file.update(decoder=_METASPACE))),
    Case("no merges", damage=tokenized(lambda file: file["model"].update(merges=[]))),
    Case("spaces dropped", damage=tokenized(lambda file: file.update(pre_tokenizer={"type": "Whitespace"}))),
    Case("text lowercased", damage=tokenized(lambda file: file.update(normalizer={"type": "Lowercase"}))),
    Case("token ids off by one", damage=tokenized(renumbered)),
    Case("temperature 1.5, top_k 0, best_of 1", sampling=sampled(temperature=1.5, top_k=0, best_of=1)),
    Case("temperature 2, top_k 0, best_of 4", sampling=sampled(temperature=2, top_k=0)),
    Case("temperature 3, top_k 500", sampling=sampled(temperature=3, top_k=500)),
    Case("temperature 10, top_k 40", sampling=sampled(temperature=10)),
    Case("frequency_penalty -2", sampling=sampled(frequency_penalty=-2)),
    Case("default templates, no stop word", formatter={}, sampling=sampled(stopping_words=[], max_output_tokens=96)),
    Case("Llama 3's templates", formatter=LLAMA_3, sampling=sampled(max_output_tokens=96)),
    Case("Alpaca's templates, no stop word", GPT2, formatter=ALPACA, sampling=sampled(stopping_words=[])),
]

# What five real submissions asked for.
_FIELD = {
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
_PLAIN = sampled(temperature=1, top_k=0, best_of=1)
_SHORT = {"max_input_tokens": 256}

SOUND = [
    *(Case(f"135M {profile}", profile=profile) for profile in ("none", "w8a16", "w8a8", "fp8", "w4a16")),
    *(Case(f"135M, settings {key}", formatter=f, sampling=s) for key, (f, s) in _FIELD.items()),
    *(Case(f"135M w4a16, settings {key}", SMALL, "w4a16", *_FIELD[key]) for key in "BE"),
    Case("135M, all defaults", formatter={}, sampling={}),
    Case("135M, own template", formatter=OWN, sampling=sampled(stopping_words=[])),
    Case("135M w4a16, own template", profile="w4a16", formatter=OWN, sampling=sampled(stopping_words=[])),
    Case("135M, greedy", sampling=sampled(temperature=0)),
    Case("135M, temperature 1, top_k 0, best_of 1", sampling=_PLAIN),
    Case("135M w4a16, temperature 1, top_k 0, best_of 1", profile="w4a16", formatter={}, sampling=_PLAIN),
    Case("135M, temperature 1.3, best_of 1", sampling=sampled(temperature=1.3, best_of=1)),
    Case("135M, penalties of 1", sampling=sampled(presence_penalty=1, frequency_penalty=1, best_of=1)),
    Case("135M, a window of 64", sampling=sampled(max_input_tokens=64, max_output_tokens=12)),
    Case("135M, replies of 4 tokens", sampling=sampled(temperature=1, max_output_tokens=4, best_of=1)),
    Case("360M", MEDIUM),
    Case("360M w8a8, own template", MEDIUM, "w8a8", OWN, sampled(stopping_words=[], best_of=1)),
    Case("360M w4a16, settings E", MEDIUM, "w4a16", *_FIELD["E"]),
    Case("1.7B", LARGE, sampling=sampled(best_of=2, **_SHORT)),
    Case("1.7B w4a16, default templates", LARGE, "w4a16", {}, _SHORT | {"best_of": 1}),
    Case("distilgpt2", GPT2, "none", {}, _SHORT | {"best_of": 4}),
    Case("distilgpt2, best_of 1", GPT2, "none", {}, _SHORT | {"best_of": 1}),
    Case("distilgpt2, settings B", GPT2, "none", *_FIELD["B"]),
    Case("distilgpt2, top_k 0, best_of 1", GPT2, "none", {}, _SHORT | {"best_of": 1, "top_k": 0}),
]
