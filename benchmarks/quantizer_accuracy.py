"""Each profile's accuracy against llmcompressor's, on the real SmolLM2-135M and the same text.

Every artifact is loaded by stock transformers, which also quantizes activations where the profile says so.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from benchmarks.common import download
from benchmarks.peers import peer_command, peer_name
from benchmarks.quantizer import PROFILES
from quantize.build import build

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512


@dataclass(frozen=True)
class Scores:
    """Per-window scores: the mean loss, and top-1 agreement with and KL divergence from the original model."""

    loss: torch.Tensor
    agreement: torch.Tensor
    divergence: torch.Tensor


def windows(source: Path, count: int) -> torch.Tensor:
    """Returns token windows from across Python's language reference, which is English that every machine has."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = [text for text in paragraphs if len(text) > 200 and not re.search(r"::=|>>>|[-=*]{4}", text)]
    ids = torch.tensor(AutoTokenizer.from_pretrained(source)("\n\n".join(prose), verbose=False).input_ids)
    every = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    return every[:: max(1, len(every) // count)][:count]


@torch.no_grad()
def predictions(model, text: torch.Tensor):
    for window in text:
        yield model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def load(folder: Path):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def score(predicted, original: list[torch.Tensor], text: torch.Tensor) -> Scores:
    rows = [
        (
            torch.nn.functional.nll_loss(ours, window[1:]),
            (ours.argmax(-1) == theirs.argmax(-1)).float().mean(),
            torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean"),
        )
        for ours, theirs, window in zip(predicted, original, text, strict=True)
    ]
    return Scores(*torch.tensor(rows).T)


def row(profile: str, ours: Scores, peers: Scores) -> str:
    """Formats a table row. Windows are compared in pairs, so that their own variance does not hide a difference."""
    cells = [profile]
    for name, better, text in (
        ("loss", -1, lambda value: f"{math.exp(value):.3f}"),
        ("agreement", 1, lambda value: f"{value:.2%}"),
        ("divergence", -1, lambda value: f"{value:.5f}"),
    ):
        mine, theirs = getattr(ours, name), getattr(peers, name)
        gain = better * (mine - theirs)
        tie = abs(gain.mean()) <= 2 * gain.std() / math.sqrt(len(gain))
        verdict = "same" if not gain.any() else "tie" if tie else "better" if gain.mean() > 0 else "WORSE"
        cells.append(f"{text(mine.mean())} / {text(theirs.mean())} ({verdict})")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    logging.set_verbosity_error()
    source = download(MODEL)
    text = windows(source, parser.parse_args().windows)
    original = list(predictions(load(source), text))
    perplexity = math.exp(score(original, original, text).loss.mean())
    print(f"{MODEL}, {text.numel():,} tokens; its own perplexity is {perplexity:.3f}. Slipway / {peer_name()}:\n")
    print("| profile | perplexity | top-1 agreement | KL divergence |\n|---|---|---|---|", flush=True)
    for profile in PROFILES:
        with tempfile.TemporaryDirectory() as folder:
            ours, peers = Path(folder, "ours"), Path(folder, "peers")
            build(str(source), str(ours), profile)
            scheme = json.loads((ours / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
            command = peer_command(source, peers, profile, group=scheme["weights"].get("group_size", 0))
            subprocess.run(command, check=True, capture_output=True)
            scores = [score(predictions(load(artifact), text), original, text) for artifact in (ours, peers)]
        print(row(profile, *scores), flush=True)
    print("\nA tie is a difference within twice its standard error over the windows.")


if __name__ == "__main__":
    main()
