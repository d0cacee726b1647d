"""Summaries of proposed outlines, objects and masks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from siftlake.cli.formatting import Lines, SummaryContext, format_list, pluralise

if TYPE_CHECKING:
    from siftlake.pipelines.proposals.acceptance import DecisionCounts
    from siftlake.pipelines.proposals.store import ProposalCounts


def format_proposal_counts(counts: ProposalCounts, source: str, context: SummaryContext) -> Lines:
    if counts.samples:
        contents = _describe_contents(counts.samples, counts.objects, counts.masks)
        yield f"Proposed annotations for {contents}. These are predictions, not labels."
    else:
        yield "Nothing new was proposed."
    if counts.unreadable:
        yield f"{pluralise(len(counts.unreadable), 'image')} could not be read. See `check`."
        yield from format_list(f"{uri}: {reason}" for uri, reason in counts.unreadable.items())
    if counts.waiting:
        yield f"Waiting for a decision: {counts.waiting:,}. See the Proposals page: {context.format_command('ui')}"
    if counts.held_out:
        yield f"  In val or test, where each must be accepted in the editor: {counts.held_out:,}."
    if counts.waiting > counts.held_out:
        yield f"To accept them in bulk: {context.format_command('accept', '--from', source)}"
    if counts.unsure:
        frames = pluralise(counts.unsure, "frame")
        yield f"Propagation is unsure of {frames}. To queue those for labelling: {context.format_command('select')}"


def format_decision_counts(counts: DecisionCounts, is_dry_run: bool) -> Lines:
    verb = "reject" if counts.rejected else "accept"
    action = f"Would {verb}" if is_dry_run else f"{verb.capitalize()}ed"
    yield f"{action} the proposals of {_describe_contents(counts.decided, counts.objects, counts.masks)}."
    reasons = {
        "Left in val or test, where each must be accepted in the editor": counts.held_out,
        "Left as unsure, for `select` to ask for": counts.unsure,
        "Left because they are queued for a person, or skipped": counts.queued,
    }
    yield from (f"  {reason}: {count:,}." for reason, count in reasons.items() if count)


def _describe_contents(sample_count: int, object_count: int, mask_count: int) -> str:
    contents = [pluralise(count, noun) for count, noun in ((object_count, "object"), (mask_count, "mask")) if count]
    return pluralise(sample_count, "sample") + (f" ({' and '.join(contents)})" if contents else "")
