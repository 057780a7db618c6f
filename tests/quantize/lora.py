"""Helpers that save LoRA adapters with PEFT, and compare PEFT's logits with those of the merged artifact."""

from contextlib import contextmanager

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from quantize.adapters.source import open_model
from quantize.build import build
from quantize.checkpoint import read_checkpoint
from tests.support.checkpoints import edited_json
from tests.support.reference import IDS

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CAUSAL = transformers.AutoModelForCausalLM


def _base_model(base, rows, loader, loading):
    torch.manual_seed(1)
    model = loader.from_pretrained(base, **loading or {})
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def train(folder, base, *, rows=None, loader=CAUSAL, loading=None, save=None, **settings):
    """Saves an adapter in which every trainable parameter was perturbed, and returns its model."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = get_peft_model(_base_model(base, rows, loader, loading), config)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **save or {})
    return model.eval()


def adapter(folder, base, **options):
    train(folder, base, **options)
    return folder


def loaded_by_peft(folder, base, rows=None, loader=CAUSAL, loading=None):
    return PeftModel.from_pretrained(_base_model(base, rows, loader, loading), folder).eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def change_settings(folder, **changes):
    with edited_json(folder / SETTINGS) as settings:
        settings |= changes
    return folder


@contextmanager
def edited_weights(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    yield tensors
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / WEIGHTS)


def rename_weights(folder, rename):
    with edited_weights(folder) as tensors:
        renamed = {rename(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors |= renamed


def read_merged(folder, role="model", compare_in_full=False):
    return read_checkpoint(open_model(str(folder), "main", None, role=role), role, compare_in_full=compare_in_full)


def merged(folder, loader=CAUSAL, role="model"):
    """Returns the artifact as stock transformers loads it, which must use every tensor and lack none."""
    build(str(folder), str(artifact := folder.with_name(f"{folder.name}-artifact")), "none", role=role)
    model, report = loader.from_pretrained(artifact, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()


def assert_same_logits(ours, theirs):
    np.testing.assert_allclose(logits(ours), logits(theirs), atol=2e-3)
