"""The predictor's measurements that do not depend on machine load: accuracy, memory growth and reward gain."""

import random
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import numpy as np
import psutil
import requests
import torch
import transformers
import yaml

from serving.artifacts.checkpoint import ArtifactCheckpoint
from serving.artifacts.tokenizer_files import load_tokenizer
from serving.engines.embedded.factory import open_decoder
from submission.prompts.tagged_text import TaggedText
from submission.settings.serving import EmbeddedSettings
from tests.serving.predictors import ROOT, run_predictor

# Ordinary English that every Python has: the language reference.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions", "types", "compound")).split())
REWARD_EXAMPLE = yaml.safe_load((ROOT / "examples" / "smollm2-sst2.yaml").read_text())

_PASSAGES, _PROMPT, _CANDIDATES, _STEPS = 3, 512, 4, 48
OPENERS = (
    *("How was your day?", "It has been raining all week.", "I missed the train this morning."),
    *("What do you think of this town?", "Tell me about your last trip.", "I have an exam tomorrow."),
    *("The soup is cold.", "Did you watch the match?", "My phone broke again.", "What is the office like on Mondays?"),
    *("I cannot sleep.", "How did the meeting go?"),
)


def top1_agreement(artifact: Path) -> tuple[float, int]:
    """Returns the top-1 agreement with transformers in fp32, over prefill and batched decoding, and its tokens."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(artifact, dtype=torch.float32)
    length = _PROMPT + _STEPS
    decoder = open_decoder(EmbeddedSettings(), ArtifactCheckpoint(artifact), length)
    ids = load_tokenizer(artifact).encode(TaggedText.untrusted(PROSE[:20_000])).ids
    same = []
    for start in range(0, _PASSAGES * length, length):
        passage, memory = ids[start : start + length], decoder.new_cache(None, 0, _PROMPT)
        ours = list(decoder.prefill(memory, 0, passage[:_PROMPT], "all").argmax(-1))
        step = decoder.start_decoding(memory, _PROMPT, _CANDIDATES, _STEPS)
        ours += [step(list(range(_CANDIDATES)), [token] * _CANDIDATES)[-1].argmax() for token in passage[_PROMPT:]]
        with torch.no_grad():
            same += list(np.array(ours) == stock(torch.tensor([passage])).logits[0].argmax(-1).numpy())
    return fmean(same), len(same)


def memory_growth(artifact: Path, count: int = 2000) -> list[float]:
    """Returns resident MiB after a warm-up that fills the prefix cache, and after each quarter of the requests."""
    rng, words = random.Random(0), PROSE.split()
    params = {"best_of": 4, "max_input_tokens": 256, "max_output_tokens": 8}
    with run_predictor("--model", artifact, generation_params=params) as server, requests.Session() as session:
        server.wait_until_ready()

        def resident_after(requests_made: int) -> float:
            for _ in range(requests_made):
                texts = [" ".join(rng.choices(words, k=8)) for _ in range(rng.randint(2, 12))]
                chat = {"memory": texts[0], "chat_history": [{"sender": "User", "message": text} for text in texts[1:]]}
                session.post(f"{server.url}/v1/models/model:predict", json={"instances": [chat]}).raise_for_status()
            return psutil.Process(server.process.pid).memory_info().rss / 2**20

        return [resident_after(300), *(resident_after(count // 4) for _ in range(4))]


def reward_gain(model: Path, reward: Path) -> tuple[float, float, int, int]:
    """Returns the mean reward at best-of-1 and best-of-8, how many chats best-of-8 won, and the number of chats."""
    config = {key: REWARD_EXAMPLE[key] for key in ("formatter", "reward_formatter", "generation_params")}
    with run_predictor("--model", model, "--reward", reward, **config) as server:
        server.wait_until_ready()

        def score(message: str, best_of: int, seed: int) -> float:
            chat = {
                "memory": "You are chatting with a friend.",
                "chat_history": [{"sender": "User", "message": message}],
            }
            (prediction,) = server.predict(chat, best_of=best_of, seed=seed, candidates=True).json()["predictions"]
            return prediction["candidates"][0]["score"]

        # Different seeds, or the single candidate would be one of the eight and could never win.
        pairs = [(score(message, 1, 2 * n), score(message, 8, 2 * n + 1)) for n, message in enumerate(OPENERS)]
    ones, eights = zip(*pairs, strict=True)
    return fmean(ones), fmean(eights), sum(eight > one for one, eight in pairs), len(pairs)
