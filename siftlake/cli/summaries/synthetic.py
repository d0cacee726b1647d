"""The summary of `fill`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_reasons, format_table, pluralise

if TYPE_CHECKING:
    from siftlake.pipelines.synthetic.fill import FillResult
    from siftlake.synthetic.mixing_ratios import MixingRatioScore
    from siftlake.synthetic.trial import TrialScore

GAIN_HEADER = "gain in points (95% interval)"


def format_fill(result: FillResult, context: SummaryContext) -> Lines:
    if not result.classes:
        yield "No class is below the target size, which by default is the mean class size. --per-class changes it."
        return
    yield _format_class_table(result)
    for entry in result.classes:
        if entry.unlabelled:
            yield (
                f"About {pluralise(entry.unlabelled, 'unlabelled sample')} may belong to {entry.label!r}. "
                "Real samples help more than generated ones, so label those first:"
            )
            yield f"  {context.format_command('select', '--find', entry.label)}"
    if result.run:
        yield from _format_generation_outcome(result, context)


def _format_class_table(result: FillResult) -> str:
    header = ["class", "real", "needed"]
    rows: list[list[object]] = [[entry.label, entry.real, entry.lacking] for entry in result.classes]
    if result.method:  # otherwise there is only the plan
        header += ["passed filter", "rejected", "used", "KID"]
        for row, entry in zip(rows, result.classes, strict=True):
            rejections = ", ".join(f"{count} {reason}" for reason, count in entry.dropped.items())
            row.extend([entry.passed, rejections, entry.used, "" if entry.kid is None else f"{entry.kid:.3f}"])
    return format_table(header, rows)


def _format_generation_outcome(result: FillResult, context: SummaryContext) -> Lines:
    yield from format_reasons(result.skipped)
    if result.trial:
        yield "\nTrial: common classes were cut to a few images, filled, and scored on their other images."
        header = ["method", "generated", "F1 of a cut class", GAIN_HEADER]
        rows = [(row.method, row.generated, f"{row.score:.1%}", _format_gain(row)) for row in result.trial]
        yield format_table(header, rows)
    if not result.method:
        yield "No method is likely to help on these images, so no fill was made. Label more of the rare classes."
        yield f"Training corrects for a long tail without fills: {context.format_command('train')}"
        return
    if result.report is None:
        yield "No image could be generated that passed the filter. Try another --strength, --method or --model."
        return
    yield f"KID is the kernel distance to the real images, on embeddings from {result.encoder}; lower is better."
    yield f"Sharpness separates generated from source images with AUC {result.sharpness_auc:.2f}; 0.5 is ideal.\n"
    if result.shares:
        yield from format_mixing_ratios(result.shares, result.figure)
    else:
        yield "The generated images were not tested on held-out samples, so their effect here is unknown."
    if result.used:
        yield (
            f"Training now uses {pluralise(result.used, 'generated image')} from the {result.method} method, "
            f"{result.share:.0%} of those that passed the filter: {context.format_command('train')}"
        )
    else:
        yield "No fraction of the generated images scored significantly above the real images alone, so none is used."
    yield f"Contact sheet: {result.report}"


def format_mixing_ratios(ratio_scores: list[MixingRatioScore], metric_name: str) -> Lines:
    """Yield a table of the held-out score for each fraction of the synthetic samples."""
    rows = [
        (f"{ratio.share:.0%}", ratio.synthetic, f"{ratio.score:.1%}", _format_gain(ratio) if ratio.share else "")
        for ratio in ratio_scores
    ]
    yield format_table(["fraction", "synthetic samples", f"held-out {metric_name}", GAIN_HEADER], rows)


def _format_gain(score: MixingRatioScore | TrialScore) -> str:
    return f"{100 * score.gain:+z.1f} ({100 * score.low:+z.1f} to {100 * score.high:+z.1f})"
