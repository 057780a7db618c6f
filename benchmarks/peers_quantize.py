"""A script for the peers' environment, which runs one of llmcompressor's two data-free quantization methods."""

import sys
import time

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESETS = {"w8a16": "W8A16", "w8a8": "W8A8", "fp8": "FP8_DYNAMIC", "w4a16": "W4A16"}


def main(source, dest, profile, route, group):
    began = time.perf_counter()
    scheme = preset_name_to_scheme(PRESETS[profile], ["Linear"])
    if profile == "w4a16":
        scheme.weights.group_size = int(group)
    elif profile == "w8a16":
        # Some releases' preset is grouped. Slipway's is per channel, so use that for both.
        scheme.weights = preset_name_to_scheme("W8A8", ["Linear"]).weights
    if route == "oneshot":
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
        oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]))
        model.save_pretrained(dest, save_compressed=True)
        AutoTokenizer.from_pretrained(source).save_pretrained(dest)
    else:
        model_free_ptq(
            source, dest, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], max_workers=2, device="cpu"
        )
    print(f"\n{time.perf_counter() - began}")


if __name__ == "__main__":
    main(*sys.argv[1:])
