"""Simulates the GPU-hours of a day of submissions, with and without sharing: `python -m benchmarks.gpu_hours`.

300 submissions arrive at random times of a day, on 5 bases whose popularity falls as 1/rank, and each lives 4 hours.
An engine takes one GPU from its first lease to its last release, so no engine's traffic is taken to need a second.
"""

import random
from collections import defaultdict
from itertools import pairwise
from statistics import fmean

SUBMISSIONS, BASES, HOURS = 300, 5, 4
# The shares of variants, LoRAs and full fine-tunes.
MIXES = ((0.4, 0.4, 0.2), (0.25, 0.25, 0.5), (0.1, 0.1, 0.8))
# The share of LoRAs that must be merged, and so need an engine of their own.
MERGED = 0.1


def gpu_hours(mix, rng):
    arrivals = defaultdict(list)
    for number in range(SUBMISSIONS):
        (kind,) = rng.choices(["variant", "LoRA", "fine-tune"], mix)
        (base,) = rng.choices(range(BASES), [1 / rank for rank in range(1, BASES + 1)])
        has_own_weights = kind == "fine-tune" or (kind == "LoRA" and rng.random() < MERGED)
        arrivals[f"own {number}" if has_own_weights else f"base {base}"].append(rng.uniform(0, 24))
    total = 0
    for times in map(sorted, arrivals.values()):
        total += HOURS + sum(min(HOURS, later - earlier) for earlier, later in pairwise(times))
    return total


def main():
    print("| variants | LoRAs | full fine-tunes | GPU-hours | without sharing |\n|---|---|---|---|---|")
    for mix in MIXES:
        hours = fmean(gpu_hours(mix, random.Random(seed)) for seed in range(100))
        print(f"| {' | '.join(f'{share:.0%}' for share in mix)} | {hours:.0f} | {SUBMISSIONS * HOURS} |")


if __name__ == "__main__":
    main()
