"""Tiny checkpoints with random weights, written by transformers itself."""

import json
import math
import random
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path

VOCABULARY = 512
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large enough that the next token depends on the context, which the default of 0.02 is not at this width.
    "initializer_range": 0.1,
}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 2048}
_BERT = {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}
_BERT |= {"cls_token_id": 1, "sep_token_id": 2}

# Each family's `model_type` and settings.
_FAMILIES = {
    "llama": ("llama", _DECODER),
    "mistral": ("mistral", _DECODER),
    "mistral-nemo": ("mistral", _DECODER | {"head_dim": 32}),
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 32}),
    "gemma": ("gemma", _DECODER | {"head_dim": 32}),
    "gemma2": ("gemma2", _DECODER | {"head_dim": 32}),
    "gemma3": ("gemma3_text", _DECODER | {"head_dim": 32}),
    "phi3": ("phi3", _DECODER | {"original_max_position_embeddings": 2048}),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "gpt2": ("gpt2", _GPT2),
}
# The first Gemma differs from Llama only in its defaults, and is left out to keep the tests quick.
ARCHITECTURES = [name for name in _FAMILIES if name != "gemma"]

_WORDS = (
    "the a you I we it is are was not and or but to of in on at with for what how why where hello there today "
    "tomorrow weather story friend good night morning tell me about like think know want really little long User Bot "
    "You user assistant system persona smiles laughs walks looks says river forest city music book dinner question"
)


def tiny_checkpoint(folder, architecture="llama", *, dtype="bfloat16", seed=0, max_shard_size="1GB", **config) -> Path:
    """A causal language model. `config` overrides settings of its config.json."""
    from transformers import AutoModelForCausalLM

    model_type, settings = _FAMILIES[architecture]
    return _save(AutoModelForCausalLM, folder, model_type, settings | config, dtype, seed, max_shard_size)


def tiny_classifier(folder, architecture="gpt2", labels=1, *, dtype="float32", seed=0, **config) -> Path:
    """A reward model: an encoder's `model_type`, such as `bert`, or any of `ARCHITECTURES`."""
    from transformers import AutoModelForSequenceClassification

    model_type, settings = _FAMILIES.get(architecture, (architecture, _BERT))
    settings = settings | {"num_labels": labels} | config
    return _save(AutoModelForSequenceClassification, folder, model_type, settings, dtype, seed, "1GB")


def _save(auto_class, folder, model_type, settings, dtype, seed, max_shard_size):
    import torch
    from transformers import AutoConfig
    from transformers.utils import logging

    logging.disable_progress_bar()
    config = AutoConfig.for_model(model_type, **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0} | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto_class.from_config(config).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    pad, start, end = SPECIAL_TOKENS
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=_tokenizer(), pad_token=pad, bos_token=start, eos_token=end)
    tokenizer.save_pretrained(folder)
    return Path(folder)


@cache
def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    chooser = random.Random(0)
    tokenizer.train_from_iterator(
        ["\n".join(f"{word} {word}" for word in chooser.choices(_WORDS.split(), k=2000))], trainer
    )
    return tokenizer


def generated_checkpoint(
    folder,
    *,
    layers=4,
    hidden=1024,
    inner=None,
    vocabulary=VOCABULARY,
    layers_a_file=2,
    sparse=False,
    heads=None,
    kv_heads=None,
    seed=0,
) -> Path:
    """A bf16 Llama of any size, streamed to disk without torch. Its weights are noise, and partly repeat.

    If `sparse`, all but the first 64 KiB of each tensor is a hole in its file, which reads as zeros.
    """
    import numpy as np

    from quantize.architectures import slots
    from quantize.architectures.config import ModelConfig
    from quantize.formats.safetensors_header import write_header

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"hidden_size": hidden, "intermediate_size": inner or 2 * hidden, "num_hidden_layers": layers}
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_attention_heads": heads or hidden // 64, **sizes}
    config |= {"num_key_value_heads": kv_heads} if kv_heads else {}
    (folder / "config.json").write_text(json.dumps(config))
    _tokenizer().save(str(folder / "tokenizer.json"))
    chooser = np.random.default_rng(seed)
    noise = ((chooser.standard_normal(2**22, np.float32) * np.float32(0.02)).view(np.uint32) >> 16).astype(np.uint16)
    every, step = list(slots(ModelConfig("generated", config, "model"))), 9 * layers_a_file
    files = [every[start : start + step] for start in range(0, len(every), step)]
    for number, tensors in enumerate(files, 1):
        with (folder / f"model-{number:05}-of-{len(files):05}.safetensors").open("wb") as file:
            file.write(write_header((slot.name, "BF16", slot.shape) for slot in tensors))
            for slot in tensors:
                left, end = math.prod(slot.shape), file.tell() + 2 * math.prod(slot.shape)
                left = min(left, 2**15) if sparse else left
                while left:
                    left -= file.write(noise[chooser.integers(2**21) :][:left]) // 2
                file.truncate(file.seek(end))
    return folder


def fine_tune(source, folder, seed=1, change=0.2) -> Path:
    """A copy of a safetensors checkpoint in which every weight is a little different."""
    import torch
    from safetensors.torch import load_file, save_file

    generator = torch.Generator().manual_seed(seed)
    for path in Path(shutil.copytree(source, folder)).glob("*.safetensors"):
        tensors = load_file(path)
        changed = {
            name: each * (1 + change * torch.randn(each.shape, generator=generator)).to(each.dtype)
            for name, each in tensors.items()
        }
        save_file(changed, path.with_suffix(".new"), {"format": "pt"})
        path.with_suffix(".new").replace(path)
    return Path(folder)


@contextmanager
def edited_json(path):
    """Gives the document in a file, and writes it back."""
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def load_tensors(folder) -> dict:
    """Every tensor in a folder's safetensors files."""
    from safetensors.torch import load

    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in load(path.read_bytes()).items()}


@contextmanager
def edited_tensors(folder):
    """Gives the tensors of a checkpoint that has one file, and writes them back."""
    from safetensors.torch import save_file

    tensors = load_tensors(folder)
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def split_in_shards(folder, count=3, *, stem="model", ending="safetensors", index=True, **options) -> list[Path]:
    """Replaces model.safetensors by shards. `options` go to torch.save."""
    import torch
    from safetensors.torch import save_file

    tensors, places = load_tensors(folder), {}
    (folder / "model.safetensors").unlink()
    paths = [folder / f"{stem}-{number:05}-of-{count:05}.{ending}" for number in range(1, count + 1)]
    for number, path in enumerate(paths):
        part = {name: tensors[name].clone() for name in sorted(tensors)[number::count]}
        (save_file if ending == "safetensors" else torch.save)(part, path, **options)
        places |= dict.fromkeys(part, path.name)
    if index:
        (folder / f"{stem}.{ending}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return paths
