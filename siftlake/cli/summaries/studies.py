"""The summary of `study`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from siftlake.cli.formatting import Lines, SummaryContext, format_count, format_list, format_table
from siftlake.cli.summaries.synthetic import format_mixing_ratios
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES

if TYPE_CHECKING:
    from siftlake.pipelines.studies.study import StudyResult


def format_study(result: StudyResult, context: SummaryContext) -> Lines:
    if result.kind == "noise":
        yield from _format_noise_study(result)
    elif result.kind == "transfer":
        yield from _format_transfer_study(result)
    else:
        yield from format_mixing_ratios(result.shares, result.figure)
    yield from result.notes
    yield from format_count(result.resumed, "Trials reused from an interrupted run")
    yield f"Report: {result.report}"
    yield f"To list every trial: {context.format_command('sql', f'FROM studies WHERE study={result.run!r}')}"


def _format_noise_study(result: StudyResult) -> Lines:
    noisy_arms = [arm for arm in result.summary if not arm["cleaned"]]
    cleaned_arms = [arm for arm in result.summary if arm["cleaned"]]
    rows = [
        (
            noisy["encoder"],
            noisy["init"],
            f"{noisy['rate']:+.0%}",
            f"{noisy['auroc']:.4f} / {cleaned['auroc']:.4f}",
            f"{noisy['aupr']:.4f} / {cleaned['aupr']:.4f}",
            f"{noisy['wrong']:.0f} / {cleaned['wrong']:.0f}",
        )
        for noisy, cleaned in zip(noisy_arms, cleaned_arms, strict=True)
    ]
    yield "Median scores on val, before / after cleaning the corrupted labels:"
    yield format_table(["encoder", "init", "noise rate", "AUROC", "AUPR", "wrong labels"], rows)

    significant_tests = sorted((test for test in result.tests if test.verdict == "differs"), key=lambda test: test.p)
    yield f"Significant differences after Bonferroni correction: {len(significant_tests)} of {len(result.tests)} tests"
    yield from format_list(
        f"{test.test}, {test.metric}: {test.first} -> {test.second}: {test.difference:+.4f}, "
        f"p = {test.p_bonferroni:.1g}"
        for test in significant_tests
    )
    underpowered_count = sum(test.verdict == "too few seeds" for test in result.tests)
    yield from format_count(underpowered_count, "Tests with too few seeds to reach significance", "Raise --seeds.")


def _format_transfer_study(result: StudyResult) -> Lines:
    rows = [
        (
            arm["trained_on"],
            arm["tested_on"],
            arm["samples"],
            arm["other_classes"],
            _format_transfer_score(arm, "accuracy", "low", "high"),
            _format_transfer_score(arm, "macro_f1", "macro_f1_low", "macro_f1_high"),
        )
        for arm in result.summary
    ]
    yield format_table(["trained on", "tested on", "samples", "other_classes", "accuracy", "macro F1"], rows)


def _format_transfer_score(arm: dict[str, Any], metric_key: str, low_key: str, high_key: str) -> str:
    if arm["samples"] < MIN_SCORED_SAMPLES:
        return "too few samples"
    return f"{arm[metric_key]:.1%} ({arm[low_key]:.0%} to {arm[high_key]:.0%})"
