"""Build times of another model family and of an adapter, against a Llama of the same weights; and a first `check`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.common import GIB, LARGE, Row, Run, download, hardware, print_rows, run
from quantize.architectures import slots
from quantize.architectures.config import ModelConfig

RANK = 16
MAX_PEAK_BYTES = 1.5 * GIB
_PEFT_MERGE_SCRIPT = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
_MAKE_TINY = "import sys; from tests.support.families import tiny_family; tiny_family(sys.argv[1], sys.argv[2], **{})"


def as_granite(source: Path, folder: Path) -> Path:
    """Relabels a Llama as Granite, which has the same tensors but is not in the quantizer's table of families."""
    folder.mkdir()
    for path in source.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path.resolve())
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "granite", "architectures": None}))
    return folder


def write_adapter(source: Path, folder: Path) -> Path:
    """Writes a random LoRA adapter for every Linear layer."""
    config, rng = (
        ModelConfig(LARGE, json.loads((source / "config.json").read_text()), "model"),
        np.random.default_rng(0),
    )
    tensors = {
        f"base_model.model.{slot.name.removesuffix('weight')}lora_{letter}.weight": 0.01
        * rng.standard_normal(shape, np.float32)
        for slot in slots(config)
        if slot.linear
        for letter, shape in (("A", (RANK, slot.shape[1])), ("B", (slot.shape[0], RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(source)}))
    return folder


def run_build(source: Path, scratch: Path, cache: str) -> Run:
    command = [sys.executable, "-m", "quantize", source, scratch / "out"]
    return run(command, scratch / "out", SLIPWAY_CACHE=str(scratch / cache))


def time_builds(source: Path, scratch: Path) -> Iterator[Row]:
    """Times the three builds in rotation, after a first round that caches the digests and the architecture."""
    # A child's peak memory counts its parent's too, so this process must stay small.
    with ProcessPoolExecutor(1) as pool:
        adapter = pool.submit(write_adapter, source, scratch / "adapter").result()
    sources = [source, as_granite(source, scratch / "granite"), adapter]
    first, *rounds = ([run_build(each, scratch, "cache") for each in sources] for _ in range(6))
    imports = min(run([sys.executable, "-c", "import quantize.command"]) for _ in range(3)).seconds
    llama, *others = (sorted(runs)[2] for runs in zip(*rounds, strict=True))
    yield "Llama, from the table", f"{llama.seconds:.2f} s, {llama.peak_bytes / 2**20:.0f} MiB", "", True
    for work, other in zip(("Granite, as transformers describes it", f"a merge of rank {RANK}"), others, strict=True):
        ratio = (other.seconds - imports) / (llama.seconds - imports)
        result = f"{other.seconds:.2f} s, {other.peak_bytes / 2**20:.0f} MiB: {ratio:.2f}× without imports"
        yield work, result, "2×, 1.5 GiB", ratio <= 2 and other.peak_bytes < MAX_PEAK_BYTES
    result = f"{first[1].seconds:.2f} s, {first[1].peak_bytes / 2**20:.0f} MiB"
    yield "Granite's first build, with torch's import", result, "1.5 GiB", first[1].peak_bytes < MAX_PEAK_BYTES
    peer = run([sys.executable, "-c", _PEFT_MERGE_SCRIPT, source, sources[2], scratch / "out"])
    yield "the merge alone, by PEFT", f"{peer.seconds:.1f} s, {peer.peak_bytes / GIB:.1f} GiB", "", True


def time_checks(source: Path, scratch: Path) -> Iterator[Row]:
    folders = {"the 1.7B, a Llama": source, "the same as a Granite": scratch / "granite"}
    for family, settings in (("qwen3_5_text", {"num_hidden_layers": 64}), ("glm4_moe", {"num_hidden_layers": 92})):
        folders[f"a narrow {family} of {settings['num_hidden_layers']} layers"] = folder = scratch / family
        run([sys.executable, "-c", _MAKE_TINY.format(settings | {"layer_types": None}), folder, family])
    for number, (work, folder) in enumerate(folders.items()):
        (file := scratch / "model.yaml").write_text(json.dumps({"model_repo": str(folder)}))
        command = [Path(sys.executable).with_name("slipway"), "check", file]
        first, again = (run(command, SLIPWAY_CACHE=str(scratch / f"cache{number}")).seconds for _ in range(2))
        yield f"first `check` of {work}", f"{first:.1f} s; again {again:.1f} s", "10 s", first < 10


def main() -> None:
    source = download(LARGE)
    print(f"{LARGE} to w8a16; {hardware()}.\n\n| work | measured | target | met |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as scratch:
        for part in (time_builds, time_checks):
            print_rows(part(source, Path(scratch)))


if __name__ == "__main__":
    main()
