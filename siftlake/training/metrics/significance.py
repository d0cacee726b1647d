"""Rank tests between the scores of repeated runs, with a Bonferroni correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class RankTestResult:
    """A test of whether two conditions differ in one metric."""

    test: str  # "Mann-Whitney" or "Wilcoxon"
    metric: str  # the name of the compared metric
    first: str  # the name of the first condition
    second: str  # the name of the second condition
    difference: float  # the second median minus the first; for paired scores, the median difference
    p: float  # the two-sided p-value
    least_p: float  # the smallest p-value that is possible with this number of scores
    p_bonferroni: float = 1  # `p` times the number of tests, at most 1
    verdict: str = ""  # "differs", "not shown", or "too few seeds" if no result could be significant


def run_mann_whitney(
    metric: str, names: tuple[str, str], first: Sequence[float], second: Sequence[float]
) -> RankTestResult:
    """Compare the independent scores `first` and `second` of the two conditions in `names`."""
    from scipy.stats import mannwhitneyu

    p_value = float(mannwhitneyu(first, second).pvalue) if len({*first, *second}) > 1 else 1
    min_p_value = 2 / math.comb(len(first) + len(second), len(first))
    difference = float(np.median(second) - np.median(first))
    return RankTestResult("Mann-Whitney", metric, *names, difference, p_value, min_p_value)


def run_wilcoxon(
    metric: str, names: tuple[str, str], first: Sequence[float], second: Sequence[float]
) -> RankTestResult:
    """Compare the paired scores `first` and `second` of the two conditions in `names`."""
    from scipy.stats import wilcoxon

    differences = np.subtract(second, first)
    p_value = float(wilcoxon(differences[differences != 0]).pvalue) if differences.any() else 1
    min_p_value = 2.0 ** (1 - len(differences))
    return RankTestResult("Wilcoxon", metric, *names, float(np.median(differences)), p_value, min_p_value)


def apply_bonferroni(results: Sequence[RankTestResult]) -> list[RankTestResult]:
    """Return `results`, one family of tests, with `p_bonferroni` and `verdict` set."""
    return [_correct_result(result, len(results)) for result in results]


def _correct_result(result: RankTestResult, test_count: int) -> RankTestResult:
    p_value = min(1.0, result.p * test_count)
    if p_value < SIGNIFICANCE_LEVEL:
        verdict = "differs"
    elif result.least_p * test_count < SIGNIFICANCE_LEVEL:
        verdict = "not shown"
    else:
        verdict = "too few seeds"
    return replace(result, p_bonferroni=p_value, verdict=verdict)
