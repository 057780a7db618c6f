import math
from itertools import combinations

import numpy as np
import pytest

from checks.compare.runner import pair_result
from checks.compare.statistics import kl_divergence, top1_agreement, win_rate_interval


@pytest.mark.parametrize(("count", "ties"), [*((n, 0) for n in (1, 3, 5, 8, 13, 20, 28, 60)), (8, 0.5), (28, 0.5)])
def test_equals_differ_in_at_most_one_comparison_in_twenty(count, ties):
    """Exactly, over every outcome. By symmetry, one side is enough."""
    risk = 0
    for decided in range(count + 1) if ties else [count]:
        chance = math.comb(count, decided) * (1 - ties) ** decided * ties ** (count - decided)
        for wins in range(decided, decided // 2, -1) if chance > 1e-3 else ():
            if not pair_result("b", "a", [1] * wins + [0] * (decided - wins) + [0.5] * (count - decided)).winner:
                break
            risk += 2 * chance * math.comb(decided, wins) / 2**decided
    assert risk <= 0.055


def test_among_many_equals_a_winner_is_just_as_rare():
    count, pairs = 28, list(combinations(range(8), 2))
    clear = [bool(pair_result("b", "a", [1] * n + [0] * (count - n), len(pairs)).winner) for n in range(count + 1)]
    runs = np.random.default_rng(0).normal(size=(2000, 8, count))
    assert np.mean([any(clear[(run[b] > run[a]).sum()] for a, b in pairs) for run in runs]) <= 0.05


def test_a_large_sample_has_the_textbooks_interval():
    margin = 1.96 * math.sqrt(0.7 * 0.3 / 1000)
    assert win_rate_interval([1] * 700 + [0] * 300) == pytest.approx((0.7 - margin, 0.7 + margin), abs=0.003)


def test_the_words_take_the_winners_side():
    assert pair_result("b", "a", [0] * 24 + [1] * 4).text.startswith("a beats b: a wins 86% of 28 (")
    assert "no clear difference" in pair_result("b", "a", [1, 1, 1]).text


def test_divergence_and_agreement():
    first, second = ({token: math.log(p) for token, p in enumerate(side)} for side in ((0.7, 0.3), (0.4, 0.6)))
    assert kl_divergence([first], [second]) == pytest.approx(0.7 * math.log(0.7 / 0.4) + 0.3 * math.log(0.3 / 0.6))
    assert (kl_divergence([first], [first]), top1_agreement([first, first], [first, second])) == (0, 0.5)
