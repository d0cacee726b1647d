"""The mask mAP of `train --task instance`, from true outlines and from outlines that `propose` derived from boxes."""

from collections.abc import Iterator

import siftlake
from benchmarks.harness import Row, Workspace, time_siftlake
from benchmarks.proposals import replace_outlines_with_proposals
from benchmarks.training import create_split_lake


def measure_scores(workspace: Workspace) -> Iterator[Row]:
    """Both models are scored on the true masks of the same test split."""
    for source in ("true outlines", "boxes alone"):
        lake = create_split_lake(workspace, "pennfudan")
        if source == "boxes alone":
            replace_outlines_with_proposals(lake, "split = 'train'")
            siftlake.accept(lake, source="boxes")
        timing = time_siftlake(lake, "train", "--task", "instance")
        score = timing.output["scores"]["test"]
        yield Row(
            f"`pennfudan` from {source}, in {timing.seconds:.0f} s",
            f"mask mAP at 0.5 {score['map50']:.1%} ({score['low']:.1%} to {score['high']:.1%}), "
            f"at 0.5:0.95 {score['map50_95']:.1%}; box mAP {score['box_map50']:.1%} and {score['box_map50_95']:.1%}",
        )
