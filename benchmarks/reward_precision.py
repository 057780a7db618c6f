"""How often a reward model's precision changes which candidate wins: `python -m benchmarks.reward_precision`.

Without a GPU, 16-bit products are emulated: inputs and results are rounded, and sums are kept in fp32, as on a GPU.
"""

import random
import tempfile
from pathlib import Path

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.common import SMALL, hardware
from benchmarks.predictor_quality import OPENERS
from quantize.build import build
from serving.engines.reward import RewardModel
from submission.prompts.tagged_text import TaggedText
from tests.serving.predictors import run_predictor

CLASSIFIERS = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2")
# No decoder with a trained head is small enough, so this one gets a random head.
DECODER = "distilbert/distilgpt2"
POOL, BEST_OF, DRAWS = 64, 16, 500


class Rounded(TorchFunctionMode):
    """Rounds as `torch.autocast` does, but for the layers whose result is the score."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function in (functional.linear, torch.addmm, functional.scaled_dot_product_attention)
        if not is_product or (function is functional.linear and len(args[1]) <= 2):
            return function(*args, **kwargs or {})
        return self.round(function(*map(self.round, args), **kwargs or {}))

    def round(self, value):
        return value.to(self.dtype).float() if torch.is_tensor(value) and value.is_floating_point() else value


def candidate_pools(folder: Path) -> list[list[str]]:
    """Returns the different replies that the real 135M gives to each of twelve model-written openers."""
    build(SMALL, str(folder))
    params = {"best_of": POOL, "max_output_tokens": 32, "stopping_words": [], "seed": 1}
    with run_predictor("--model", folder, generation_params=params) as server:
        server.wait_until_ready()
        chats = ({"chat_history": [{"sender": "User", "message": opener}]} for opener in OPENERS)
        replies = (server.predict(chat, candidates=True).json()["predictions"][0]["candidates"] for chat in chats)
        return [
            sorted({f"User: {opener}\nBot: {each['text']}" for each in candidates})
            for opener, candidates in zip(OPENERS, replies, strict=True)
        ]


def score(model: RewardModel, texts: list[str], dtype: torch.dtype) -> list[float]:
    rows = [model.tokenizer.encode(TaggedText.untrusted(text)).ids for text in texts]
    if torch.cuda.is_available() or dtype == torch.float32:
        model.product_dtype = dtype
        return model.score(rows)
    with Rounded(dtype):
        return model.score(rows)


def changed_winners(exact: list[list[float]], rounded: list[list[float]]) -> tuple[float, float]:
    """Returns the share of random draws with another winner, and its largest loss in standard deviations of a pool."""
    rng, losses = random.Random(0), []
    for right, other in zip(exact, rounded, strict=True):
        spread = torch.tensor(right).std().item()
        for _ in range(DRAWS):
            drawn = rng.sample(range(len(right)), BEST_OF)
            losses.append((max(right[n] for n in drawn) - right[max(drawn, key=other.__getitem__)]) / spread)
    return sum(loss > 0 for loss in losses) / len(losses), max(losses)


def main() -> None:
    print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else f'Emulated on {hardware()}'}\n")
    print("| reward model | products | another winner | largest loss, in standard deviations |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pools = candidate_pools(folder / "model")
        torch.manual_seed(0)
        decoder = transformers.GPT2ForSequenceClassification.from_pretrained(DECODER, num_labels=1)
        decoder.save_pretrained(folder / "decoder")
        transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(folder / "decoder")
        for number, source in enumerate([*CLASSIFIERS, str(folder / "decoder")]):
            build(source, str(folder / str(number)), role="reward")
            model = RewardModel(folder / str(number))
            exact = [score(model, pool, torch.float32) for pool in pools]
            for dtype in (torch.float16, torch.bfloat16):
                share, loss = changed_winners(exact, [score(model, pool, dtype) for pool in pools])
                label = source if source in CLASSIFIERS else f"{DECODER} with a random head"
                print(f"| {label} | {dtype} | {share:.2%} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
