"""`python -m benchmarks [NAME ...]` prints one table row for each figure."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    accuracy,
    assistance,
    cleaning,
    dashboard,
    dashboard_editor,
    exchange,
    fills,
    instances,
    label_sources,
    long_tails,
    million,
    object_embeddings,
    object_errors,
    prediction,
    pretraining,
    proposals,
    recipes,
    release_comparison,
    scale,
    selection,
    selection_rounds,
    speed,
    tags,
    training,
    zero_shot,
)
from benchmarks.harness import Workspace

SUITES = {
    "speed": speed.measure_main_job,
    "ingest": speed.measure_ingest,
    "video": exchange.measure_video,
    "coco": exchange.measure_coco,
    "scale": scale.measure_audit_and_select,
    "million": million.measure_commands,
    "commits": million.measure_many_commits,
    "releases": release_comparison.measure_releases,
    "memory": scale.measure_memory,
    "fidelity": accuracy.measure_fidelity,
    "objects": object_embeddings.measure_embedding,
    "objects-million": object_embeddings.measure_search,
    "labels": cleaning.measure_label_errors,
    "labels-sources": label_sources.measure_sources,
    "object-errors": object_errors.measure_planted_errors,
    "object-audit-speed": object_errors.measure_audit_time,
    "tags": tags.measure_training,
    "tags-errors": tags.measure_errors,
    "tags-selection": tags.measure_selection,
    "annotators": cleaning.measure_consensus,
    "selection": selection_rounds.measure_savings,
    "selection-adapted": selection_rounds.measure_adapted_loop,
    "selection-peers": selection_rounds.measure_other_strategies,
    "selection-thousands": selection.measure_large_budgets,
    "selection-drawn": selection.measure_spatial_tasks,
    "selection-speed": selection.measure_speed,
    "outlines": proposals.measure_outlines,
    "propagation": proposals.measure_mask_propagation,
    "propagation-objects": proposals.measure_object_propagation,
    "zero-shot": zero_shot.measure_saved_labels,
    "hunting": selection.measure_rare_class_search,
    "long-tail": long_tails.measure_probes,
    "fills": fills.measure_classes,
    "fills-networks": fills.measure_networks,
    "fills-objects": fills.measure_objects,
    "dashboard": dashboard.measure_latency,
    "editor-next": dashboard_editor.measure_next_image,
    "editor-drag": dashboard_editor.measure_dragging,
    "assist-speed": assistance.measure_speed,
    "assist-clicks": assistance.measure_clicks,
    "assist-search": assistance.measure_search,
    "forecasts": selection.measure_forecasts,
    "pretrain-speed": pretraining.measure_speed,
    "pretrain": pretraining.measure_gains,
    "pretrain-labels": pretraining.measure_gains_with_labels,
    "pretrain-methods": pretraining.measure_methods,
    "train": training.measure_scores,
    "train-speed": training.measure_speed,
    "instances": instances.measure_scores,
    "predict": prediction.measure_speed,
    "noise": recipes.measure_noise,
    "regions": recipes.measure_regions,
    "whole-loop": recipes.measure_whole_loop,
}


def main(names: list[str]) -> None:
    if "SIFTLAKE_DATA" not in os.environ or not set(names) <= set(SUITES):
        sys.exit(f"Set SIFTLAKE_DATA to the directory of benchmark sets, and name any of: {', '.join(SUITES)}")
    with tempfile.TemporaryDirectory() as scratch_directory:
        workspace = Workspace(Path(os.environ["SIFTLAKE_DATA"]).resolve(), Path(scratch_directory))
        print("| work | Siftlake | baseline | ratio |\n|---|---|---|---|")
        for name in names or SUITES:
            for row in SUITES[name](workspace):
                print("|", " | ".join(row), "|", flush=True)


main(sys.argv[1:])
