"""Summaries of the active-learning commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_list, format_table, pluralise
from siftlake.cli.summaries.proposals import format_decision_counts, format_proposal_counts
from siftlake.pipelines.score_formatting import MIN_SCORED_SAMPLES, describe_too_few_samples, format_gain
from siftlake.tasks import TAG

if TYPE_CHECKING:
    from siftlake.active.simulation import LabelSavings
    from siftlake.pipelines.active.accept import AcceptResult
    from siftlake.pipelines.active.outlook import OutlookResult
    from siftlake.pipelines.active.propose import ProposeResult
    from siftlake.pipelines.active.select import SelectResult
    from siftlake.pipelines.active.simulate import SimulateResult
    from siftlake.pipelines.active.skip import SkipResult


def format_propose(result: ProposeResult, context: SummaryContext) -> Lines:
    if result.proposals:
        yield from format_proposal_counts(result.proposals, result.source, context)
        return
    predicted = pluralise(sum(result.classes.values()), "sample")
    yield f"Predicted {predicted} from the class names: {result.model}. These are predictions, not labels."
    yield from format_list(f"{name}: {count:,}" for name, count in result.classes.items())
    if result.compared:
        yield f"They agree with {result.agreed:,} of the {pluralise(result.compared, 'training label')}."
    else:
        yield "No label has checked them yet. `select` relies on them only as far as your labels confirm them."
    if result.unpredicted:
        yield f"  Samples that could not be read: {result.unpredicted:,}. See `check`."
    if not result.current:
        yield "The trained classifier stays current."


def format_select(result: SelectResult, context: SummaryContext) -> Lines:
    yield from format_queue_status(result)
    yield from format_list(f"{pick.path}: {pick.reason}" for pick in result.picks)
    if result.sheet:
        yield from format_labelling_instructions(result.sheet, result.task, context)


def format_queue_status(result: SelectResult) -> Lines:
    yield f"Queued {pluralise(len(result.picks), 'sample')} for labelling. The queue now has {result.waiting:,}."
    if len(result.picks) < result.asked:
        yield "  No candidates remain: the others are labelled, queued, skipped, duplicates of those, or not embedded."


def format_labelling_instructions(sheet_path: str, task: str | None, context: SummaryContext) -> Lines:
    export_command = context.format_command("export", "batch", "--queue", "--format", "label-studio")
    yield f"Fill in the {'tags' if task == TAG else 'label'} column of {sheet_path}, then import it:"
    yield f"  {context.format_command('label', sheet_path)}"
    yield f"To use Label Studio instead: {export_command}"


def format_skip(result: SkipResult, context: SummaryContext) -> Lines:
    action = "Restored" if result.restored else "Excluded" if result.unusable else "Skipped"
    yield f"{action} {pluralise(result.changed, 'sample')}."


def format_outlook(result: OutlookResult, context: SummaryContext) -> Lines:
    if result.curve and result.held_out < MIN_SCORED_SAMPLES:
        yield f"No learning curve: val has {describe_too_few_samples(result.held_out)}."
    elif result.curve:
        rows = [(point.labels, f"{point.score:.1%}", f"{point.low:.1%} to {point.high:.1%}") for point in result.curve]
        yield f"Learning curve on {result.held_out:,} val samples:"
        yield format_table(["training labels", result.figure, "95% interval"], rows)
        for gain in result.gains:
            yield f"Expected gain from {gain.labels:,} more labels: {format_gain(gain.score, gain.low, gain.high)}."
    yield result.reason
    if result.advice in ("unknown", "unsure"):
        yield _suggest_val_labels(context)


def format_accept(result: AcceptResult, context: SummaryContext) -> Lines:
    if result.proposals:
        yield from format_decision_counts(result.proposals, result.dry_run)
        return
    if result.ok:
        action = "Would accept" if result.dry_run else "Accepted"
        yield f"{action} {result.accepted:,} of {pluralise(result.unlabelled, 'prediction')} as model labels."
        yield from format_list(f"{label}: {count:,}" for label, count in (result.classes or {}).items())
    else:
        yield "No predictions were accepted: no confidence threshold meets the requested error rate on val."
    if bound := result.bound:
        yield (
            f"At a confidence of {bound.confidence:.3f} or more, {bound.wrong:,} of {bound.checked:,} val predictions "
            f"are wrong. The 95% upper bound on the error rate is {bound.error:.1%}."
        )
    if not result.ok:
        yield f"Val has {pluralise(result.held_out, 'label')}; this error rate needs at least {result.needed:,}."
        yield _suggest_val_labels(context)


def _suggest_val_labels(context: SummaryContext) -> str:
    return "To label more val samples: " + context.format_command("select", "--where", "split='val'")


def format_simulate(result: SimulateResult, context: SummaryContext) -> Lines:
    label_counts = next(iter(result.strategies.values())).labels
    header = ["strategy", *map(str, label_counts), "labels random needs"]
    if result.rare:
        header.append("rare-class labels")
    rows = []
    for strategy, savings in result.strategies.items():
        row = [strategy, *(f"{score:.1%}" for score in savings.scores[: len(label_counts)])]
        row.append("" if strategy == "random" else _format_label_ratio(savings, result.seeds))
        if result.rare:
            row.append(f"{savings.rare:.1f}")
        rows.append(row)
    yield f"Mean {result.figure} by label count, over {pluralise(result.seeds, 'seed')} on {result.samples:,} samples:"
    yield format_table(header, rows)
    yield f"Plot: {result.report}"


def _format_label_ratio(savings: LabelSavings, seed_count: int) -> str:
    interval = f" ({savings.low:.1f} to {savings.high:.1f})" if seed_count > 1 else ""
    return f"{savings.ratio:.1f}x{interval}"
