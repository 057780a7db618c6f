"""Simulates an arena with known strengths: `python -m benchmarks.arena_statistics [--arena-rank PYTHON]`."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import print_rows
from tests.arena import simulation
from tests.arena.stored import standings_of

_ARENA_RANK = """
import json, sys, pandas
from arena_rank.models.bradley_terry import BradleyTerry
from arena_rank.utils.data_utils import PairDataset
votes = PairDataset.from_pandas(pandas.DataFrame(json.load(sys.stdin)))
found = BradleyTerry(votes.n_competitors).compute_ratings_and_cis(votes)
print(json.dumps([found[key].tolist() for key in ("ratings", "rating_lower", "rating_upper")]))
"""


def beside_arena_rank(python: str) -> None:
    votes = list(simulation.recorded_votes())
    done = subprocess.run([python, "-c", _ARENA_RANK], input=json.dumps(votes), capture_output=True, text=True)
    theirs = np.array(json.loads(done.stdout or done.stderr))
    with tempfile.TemporaryDirectory() as folder:
        entries = sorted(standings_of(Path(folder), votes).entries, key=lambda each: each.submission_id)
    ours = np.array([[each.rating, each.low, each.high] for each in entries]).T
    points, widths = np.abs(ours - theirs).max(axis=1), (ours[2] - ours[1]) / (theirs[2] - theirs[1])
    result = f"ratings within {points[0]:.2f} points, bounds within {points[1:].max():.2f}"
    result += f"; widths {widths.min():.3f} to {widths.max():.3f} of theirs"
    print_rows([(f"{len(votes):,} votes beside arena-rank", result, "agree", points.max() < 2)])
    print("Its ratings, lower and upper bounds:", theirs.round(2).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arena-rank", metavar="PYTHON", help="an interpreter that has the package arena-rank")
    if python := parser.parse_args().arena_rank:
        beside_arena_rank(python)
    strengths = simulation.field()
    for votes, name in ((2000, "chosen"), (5000, "chosen"), (20_000, "chosen"), (20_000, "uniform")):
        share = simulation.coverage(strengths, range(40), votes, is_uniform=name == "uniform")
        print_rows([(f"coverage after {votes:,} {name} pairs", f"{share:.1%}", "93 to 97%", 0.93 <= share <= 0.97)])
    promoted = np.mean([bool(simulation.votes_until_promotion(0, seed, 20_000)) for seed in range(2000)])
    print_rows([("an equal newcomer is promoted, in 20,000 looks", f"{promoted:.1%}", "at most 5%", promoted <= 0.05)])
    for rate in (0.55, 0.6, 0.7):
        needed = [simulation.votes_until_promotion(np.log(rate / (1 - rate)), seed, 10**6) for seed in range(500)]
        print(f"A newcomer that wins {rate:.0%} passes after a median of {statistics.median(needed):,.0f} votes.")
    chosen = simulation.votes_to_find_the_best(strengths, range(100), 500)
    uniform = simulation.votes_to_find_the_best(strengths, range(100), 1000, is_uniform=True)
    result = f"{chosen:,} against {uniform:,}: {chosen / uniform:.2f}×"
    print_rows([("votes until the best leads in 90 of 100 seasons", result, "at most 0.5×", chosen <= uniform / 2)])


if __name__ == "__main__":
    main()
