"""An incumbent stays only if it is significantly better, and every summary says which model is current and why."""

import html
import re
from dataclasses import replace
from pathlib import Path

import siftlake
from siftlake.cli.summaries import format_summary
from siftlake.pipelines.training.incumbent_comparison import ModelComparison, describe_comparison
from tests.support.basics import query_rows
from tests.support.clustered_lake import import_labels, list_images_in_split


def get_report_text(lake):
    return html.unescape(Path(siftlake.report(lake).path).read_text())


def test_incumbent_with_small_advantage_is_replaced(labelled_lake):
    val_indices = list_images_in_split(labelled_lake, "val")
    incumbent = siftlake.train(labelled_lake, minutes=0)
    # The candidate is fitted on no cow, and one val sample is a cow.
    cow_indices = [index for index in val_indices if index % 3 == 2]
    where = f"label <> 'cow' OR path = '{cow_indices[0]:03}.png'"
    result = siftlake.train(labelled_lake, minutes=0, where=where)
    assert (result.contest.theirs, result.contest.ours < 1) == (1, True)
    assert result.contest.low < 0 < result.contest.high
    assert (result.current, result.current_model) == (True, result.model)
    assert f"{result.model} is current: it is newer than {incumbent.model}" in result.decision
    assert result.decision in get_report_text(labelled_lake)


def test_significantly_better_incumbent_stays(labelled_lake):
    incumbent = siftlake.train(labelled_lake, minutes=0)
    import_labels(
        labelled_lake, {index: index + 1 for index in list_images_in_split(labelled_lake, "train")}, review=True
    )
    result = siftlake.train(labelled_lake, minutes=0)
    assert (result.current, result.current_model, result.contest.high < 0) == (False, incumbent.model, True)
    assert result.contest.error_low > 0.5
    assert query_rows(labelled_lake, "SELECT id FROM models WHERE current") == [(incumbent.model,)]
    assert result.decision.startswith(f"{incumbent.model} stays current: it is significantly better")
    assert result.decision in format_summary("train", result, {"lake": labelled_lake})
    assert result.decision in get_report_text(labelled_lake)

    siftlake.undo(labelled_lake, incumbent.run)
    assert siftlake.train(labelled_lake, minutes=0).current


def test_incumbent_stays_when_rare_classes_widen_the_macro_f1_interval():
    comparison = ModelComparison(
        "incumbent", 139, theirs=0.73, ours=0.31, groups=28, low=-0.89, high=0.05, error_low=0.1, error_high=0.4
    )
    assert describe_comparison(comparison, "new", "classify", force=False).startswith("incumbent stays current")
    assert not replace(comparison, error_low=-0.01).incumbent_wins
    assert not replace(comparison, ours=0.75).incumbent_wins


def test_decision_hides_scores_of_few_samples():
    comparison = ModelComparison(
        "incumbent", 2, theirs=1, ours=0.5, groups=2, low=-1, high=1, error_low=-1, error_high=1
    )
    decision = describe_comparison(comparison, "new", "classify", force=False)
    assert "only 2 labelled samples" in decision
    assert "%" not in decision


def test_report_scores_current_model_on_current_labels(labelled_lake):
    assert siftlake.train(labelled_lake, minutes=0).scores["test"].accuracy == 1
    test_indices = list_images_in_split(labelled_lake, "test")
    import_labels(labelled_lake, {index: index + 1 for index in test_indices[: len(test_indices) // 2]}, review=True)
    assert f"{len(test_indices)} test</td><td><b>50" in re.sub(r">\s+<", "><", get_report_text(labelled_lake))
