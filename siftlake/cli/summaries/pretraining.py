"""The summary of `pretrain`."""

from __future__ import annotations

from dataclasses import astuple, replace
from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_count, format_reasons, format_table
from siftlake.pipelines.score_formatting import format_gain

if TYPE_CHECKING:
    from siftlake.pipelines.pretraining.adaptation import AdapterSummary
    from siftlake.pipelines.pretraining.encoder_comparison import EncoderTrial
    from siftlake.pipelines.pretraining.pretrain import PretrainResult
    from siftlake.pipelines.pretraining.trainer import PretrainingSummary


def format_pretrain(result: PretrainResult, context: SummaryContext) -> Lines:
    if result.learned:
        yield from _format_training(result.learned)
    if result.adapter:
        yield from _format_adapter(result.adapter, is_trained=bool(result.learned and result.learned.curve))
    if not result.ok:
        yield "No encoder was saved. Try a lower --learning-rate, a larger --batch or another --method."
    for dataset, trial in result.trials.items():
        yield from _format_comparison(trial, str(result.name), replace(context, dataset=dataset))


def _format_training(summary: PretrainingSummary) -> Lines:
    if summary.required_minutes:
        outcome = "The network had too little time to train" if summary.curve else "The network was not trained"
        yield f"{outcome}: useful training at {summary.size} px needs --minutes {summary.required_minutes}."
    if not summary.curve:
        return
    resumed = ", resumed from a checkpoint" if summary.resumed else ""
    yield (
        f"Pretrained with {summary.method} on {summary.images:,} images ({summary.preset} preset, {summary.size} px): "
        f"{summary.epochs:.1f} epochs at {summary.images_per_second:,.0f} images/s{resumed}."
    )
    if summary.flip_decision:
        yield f"  {summary.flip_decision}"
    yield from format_count(
        summary.not_reached, "Images not decoded within the time budget", "Raise --minutes to use them."
    )
    yield from format_reasons(summary.skipped)
    columns = [column for column in summary.curve[-1] if column != "seconds"]
    rows = [[f"{point[column]:.3g}" if column in point else "" for column in columns] for point in summary.curve]
    yield format_table(columns, rows)
    if summary.failure:
        yield f"Training was stopped because {summary.failure}."


def _format_adapter(summary: AdapterSummary, is_trained: bool) -> Lines:
    weights = ", ".join(f"{name} {weight:g}" for name, weight in summary.weights.items())
    yield f"Adapted {summary.base_encoder} to {summary.images:,} images, with the weights {weights}."
    if is_trained and not summary.uses_trained_network:
        yield "  The adapter does not use the trained weights. To keep them as an encoder, pass --backbone."
    yield from format_reasons(summary.skipped)


def _format_comparison(trial: EncoderTrial, encoder: str, context: SummaryContext) -> Lines:
    """Describe how the new `encoder` compares with the data set's active encoder, and which is now active."""
    activate_command = context.format_command("embed", "--encoder", encoder)
    if trial.exposed:
        yield (
            f"Val samples of {context.dataset!r} excluded from the comparison, because an encoder or its probe was "
            f"trained on their groups: {trial.exposed:,}"
        )
    if trial.replaces_leaky_encoder:
        yield (
            f"{encoder} is now the active encoder of {context.dataset!r}: {trial.against} was trained on groups that "
            "are now in val or test, and is not significantly better."
        )
        return
    comparison = trial.proof
    if not comparison:
        yield f"The encoder was not evaluated: {context.dataset!r} needs class labels in train, and 20 in val."
        yield f"  {trial.against} remains the active encoder."
        yield f"  To evaluate it after labelling: {context.format_command('pretrain', '--judge', encoder)}"
        yield f"  To test it on boxes or masks: {context.format_command('train', '--encoder', encoder)}"
        yield f"  To activate it without evaluation: {activate_command}"
        return
    accuracies_by_encoder = {trial.against: comparison.before, encoder: comparison.after}
    rows = [
        [name, *(f"{accuracy:.1%}" for accuracy in astuple(accuracies))]
        for name, accuracies in accuracies_by_encoder.items()
    ]
    yield f"Balanced accuracy on {comparison.samples:,} val samples of {context.dataset!r}:"
    yield format_table(["encoder", "kNN", "linear probe", "5 labels per class"], rows)
    yield f"Mean gain: {format_gain(comparison.gain, comparison.low, comparison.high)}."
    if trial.activated:
        yield f"{encoder} is now the active encoder."
    else:
        yield f"That is not a significant improvement, so {trial.against} remains the active encoder."
        yield f"  To activate it anyway: {activate_command}"
