"""Runs a whole arena on this machine: `make arena`.

Three variants and a LoRA of SmolLM2 share one engine. Simulated voters rank them, the leader is promoted, and the
losers are torn down. It all happens in a temporary SLIPWAY_HOME, and only `arena.html` stays.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import requests
import yaml
from safetensors.numpy import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATTLES = 160
QUESTIONS = [
    "What shall I cook tonight?",
    "Where should I go on holiday?",
    "How do I make new friends?",
    "What is a good book for a rainy day?",
    "Why is the sky blue?",
    "How can I sleep better?",
]
SUBMISSIONS = {
    "smol_base": {"temperature": 1.0},
    "smol_focused": {"temperature": 0.4},
    "smol_wild": {"temperature": 1.4},
    "smol_lora": {"temperature": 1.0},
}
# The class's price is made up. On one machine each engine counts as one GPU of it.
PLATFORM = {"serving_classes": [{"name": "cpu", "price_per_hour": 2.5}], "lifetimes": {"destroy_inactive": "1s"}}
CHANNEL = {
    "channel": "prod",
    "traffic": {"smol_base": 100},
    "arena": {"entrants": ["smol_*"], "drop_behind": True, "max_battles": 50, "leaders": 1},
}


def slipway(*arguments: object, capture: bool = False) -> str:
    print(f"\n$ slipway {' '.join(map(str, arguments))}", flush=True)
    command = [sys.executable, "-m", "cli", *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE if capture else None).stdout


def write_lora(folder: Path) -> None:
    """Writes a LoRA of noise, which stands for a bad fine-tune that still passes the gate."""
    rng, tensors = np.random.default_rng(0), {}
    for layer in range(30):
        name = f"base_model.model.model.layers.{layer}.self_attn.o_proj"
        tensors[f"{name}.lora_A.weight"] = rng.normal(0, 0.1, (8, 576)).astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = rng.normal(0, 0.1, (576, 8)).astype(np.float32)
    config = {"peft_type": "LORA", "base_model_name_or_path": MODEL, "r": 8, "lora_alpha": 8}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["o_proj"]}))


def write_files() -> list[str]:
    write_lora(Path("lora"))
    files: dict[str, object] = {}
    for name, sampling in SUBMISSIONS.items():
        sizes = {"best_of": 1, "max_input_tokens": 256, "max_output_tokens": 20}
        repo = "./lora" if name == "smol_lora" else MODEL
        files[f"{name}.yaml"] = {"submission_id": name, "model_repo": repo, "generation_params": sampling | sizes}
    files["prod.yaml"] = CHANNEL
    for name, content in (files | {"platform.yaml": PLATFORM}).items():
        Path(name).write_text(yaml.safe_dump(content))
    return list(files)


def post(url: str, body: object, **headers: str) -> dict:
    reply = requests.post(url, json=body, headers=headers, timeout=300)
    reply.raise_for_status()
    return reply.json()


def simulated_voter(url: str, number: int) -> None:
    """Mostly picks the reply that the base model finds more fluent, and leans a little to the first."""
    rng, origin = random.Random(number), url.partition("/v1/")[0]
    question = rng.choice(QUESTIONS)
    chat = {"messages": [{"role": "user", "content": question}], "user": f"voter {number}"}

    def bits(text: str) -> float:
        body, own = {"text": f"{question}\n{text}"}, {"X-Slipway-Synthetic": "1"}
        return post(url.replace(":predict", ":score"), body, **own)["bits_per_byte"]

    battle = post(f"{origin}/v1/battles", chat)
    first, second = (bits(reply["text"]) for reply in battle["replies"])
    prefers_first = rng.random() < 1 / (1 + math.exp(12 * (first - second) - 0.3))
    post(f"{origin}/v1/feedback", {"id": battle["id"], "winner": 0 if prefers_first else 1})
    if number % 8 == 0:
        reply = post(f"{origin}/v1/chat/completions", chat)
        rating = "up" if bits(reply["choices"][0]["message"]["content"]) < 1 else "down"
        post(f"{origin}/v1/feedback", {"id": reply["id"], "rating": rating})


def run(page: Path) -> None:
    url = json.loads(slipway("up", *write_files(), "--json", capture=True))[-1]["url"]
    slipway("engines")
    print(f"\n{BATTLES} simulated voters each ask for a battle and vote.", flush=True)
    for number in range(BATTLES):
        simulated_voter(url, number)
    slipway("leaderboard", "prod", "--html", page)
    slipway("promote", "prod", "--leader", "--steps", "50,100", "--min-requests", "0")
    for _ in ("deactivates the losers", "destroys them"):
        slipway("expire", "--yes")
    slipway("usage")


def main() -> None:
    page = Path("arena.html").absolute()
    with tempfile.TemporaryDirectory(prefix="slipway-arena-") as folder:
        for name in ("PULUMI_BACKEND_URL", "SLIPWAY_API_KEY"):
            os.environ.pop(name, None)
        os.environ.update(SLIPWAY_HOME=f"{folder}/home", SLIPWAY_PLATFORM=f"{folder}/platform.yaml")
        os.environ["PULUMI_HOME"] = f"{folder}/pulumi"  # your own Pulumi login is not used
        os.chdir(folder)
        try:
            run(page)
        except (subprocess.CalledProcessError, requests.RequestException) as error:
            sys.exit(f"The example has stopped: {error}")
        finally:
            slipway("destroy", "prod", *SUBMISSIONS, "--if-exists")


if __name__ == "__main__":
    main()
