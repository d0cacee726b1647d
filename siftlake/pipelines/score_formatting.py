"""Formats a model's score for summaries, job records and reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from siftlake.training.metrics.base import Score

# A score from fewer labelled samples misleads, so it is not displayed. Results and `--json` still hold it.
MIN_SCORED_SAMPLES = 10
MIN_CLASS_SAMPLES = 5  # the same limit for the scores of one class


def describe_too_few_samples(sample_count: int) -> str:
    """Return the text that replaces a score computed from fewer than MIN_SCORED_SAMPLES samples."""
    noun = "sample" if sample_count == 1 else "samples"
    return f"only {sample_count} labelled {noun}; a score needs at least {MIN_SCORED_SAMPLES}"


def format_headline_metric(score: Score) -> str:
    """Return the main metric of `score` with its sample count and 95% interval, or why it is not displayed."""
    if score.samples < MIN_SCORED_SAMPLES:
        return describe_too_few_samples(score.samples)
    name, value = score.headline
    return f"{name} {value:.1%} on {score.samples:,} samples (95% interval {score.low:.0%} to {score.high:.0%})"


def format_gain(gain: float, low: float, high: float) -> str:
    """Return a difference between two scores from 0 to 1, and its 95% interval, in percentage points."""
    return f"{100 * gain:+z.1f} points (95% interval {100 * low:+z.1f} to {100 * high:+z.1f})"
