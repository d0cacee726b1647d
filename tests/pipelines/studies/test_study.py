import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import siftlake
from siftlake import SiftlakeError
from siftlake.cli.summaries import format_summary
from siftlake.curation import corruption
from siftlake.pipelines.studies import trial_store
from siftlake.training.metrics.significance import apply_bonferroni, run_mann_whitney, run_wilcoxon
from tests.support.basics import create_image, get_labels_by_path, query_rows, query_value, write_file
from tests.support.learnable_sets import write_stripe_classes


@given(st.integers(0, 999), st.floats(-0.99, 0.99))
def test_noise_changes_exactly_the_requested_fraction(seed, rate):
    rng = np.random.default_rng(seed)
    labels = np.arange(120) % 3
    assert (corruption.add_uniform_noise(labels, abs(rate), 3, rng) != labels).sum() == round(120 * abs(rate))
    binary = (labels == 0).astype(int)
    change = corruption.add_signed_noise(binary, rate, rng) - binary
    assert change.sum() == round(40 * rate) == np.sign(rate) * np.abs(change).sum()


def test_rank_tests_are_corrected_together_and_flag_too_few_seeds():
    scores = np.arange(8.0)
    names = ("a", "b")
    tests = [run_mann_whitney("m", names, scores, scores + 10), run_wilcoxon("m", names, scores, 2 * scores + 1)]
    corrected_tests = apply_bonferroni(
        [*tests, run_wilcoxon("m", names, scores, scores), run_wilcoxon("m", names, scores[:4], scores[:4] + 1)]
    )
    assert [test.verdict for test in corrected_tests] == ["differs", "differs", "not shown", "too few seeds"]
    assert [test.p_bonferroni for test in corrected_tests[:2]] == pytest.approx([4 * 2 / 12870, 4 * 2 / 256])


def test_a_noise_study_resumes_and_changes_nothing(labelled_lake, monkeypatch):
    def interrupt_at_third_item(step, done, total):
        if done == 3:
            raise KeyboardInterrupt

    labels_before = get_labels_by_path(labelled_lake)
    options = {"rates": "0.3", "seeds": 2}
    monkeypatch.setattr(trial_store, "COMMIT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        siftlake.study(labelled_lake, "noise", **options, progress=interrupt_at_third_item)
    assert query_value(labelled_lake, "SELECT count(*) FROM studies") == 0
    result = siftlake.study(labelled_lake, "noise", **options)
    assert (result.trials, result.resumed, query_value(labelled_lake, "SELECT count(*) FROM studies")) == (8, 6, 8)
    noisy, cleaned = (row for row in result.summary if row["rate"])
    assert cleaned["wrong"] < noisy["wrong"] / 4
    assert cleaned["macro_f1"] >= noisy["macro_f1"]
    assert get_labels_by_path(labelled_lake) == labels_before
    assert "Raise --seeds" in format_summary("study", result, {"lake": None})
    assert "Wilcoxon" in (labelled_lake / f"reports/{result.run}.html").read_text()


@pytest.mark.long
def test_a_noise_study_can_fine_tune(lake, tmp_path, tiny_cnn):
    siftlake.ingest(lake, write_stripe_classes(tmp_path / "set", 30), labels="folders")
    siftlake.embed(lake, encoder=tiny_cnn)
    result = siftlake.study(lake, "noise", target="down", rates=[-0.1], seeds=2, epochs=8, init="random")
    assert min(row["auroc"] for row in result.summary if not row["cleaned"]) > 0.7


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("noise", {"rates": "-0.5"}, "With --target"),
        ("noise", {"target": "elk"}, "The classes are"),
        ("noise", {"by": "site"}, "not an option"),
        ("transfer", {}, "two data sets or sites"),
        ("synthetic", {}, "0 synthetic"),
        ("weather", {}, "Unknown study"),
    ],
)
def test_invalid_studies_are_rejected(labelled_lake, kind, options, message):
    with pytest.raises(SiftlakeError, match=message):
        siftlake.study(labelled_lake, kind, **options)


def test_transfer_applies_the_class_map_and_never_scores_a_training_image(lake, tmp_path, tiny_vit):
    for index in range(24):
        colour = ("red", "blue")[index % 2]
        write_file(tmp_path / f"one/{colour}/{index}.png", create_image(index, colour))
        write_file(
            tmp_path / f"two/{('<b>', 'blue')[index % 2]}/{index}.png",
            create_image(index + 100 * (index > 11), colour),
        )
    for name in ("one", "two"):
        siftlake.ingest(lake, tmp_path / name, labels="folders")
        siftlake.embed(lake, encoder=tiny_vit, dataset=name)
    shared_train_count_query = (
        "SELECT count(*) FROM samples WHERE split = 'train' AND parse_filename(path, true)::INT < 12"
    )
    assert siftlake.study(lake, "transfer").summary[1]["other_classes"] > 0
    result = siftlake.study(lake, "transfer", map=write_file(tmp_path / "map.csv", "old,new\n<b>,red\n"))
    cross_dataset_arm = result.summary[1]
    assert (cross_dataset_arm["tested_on"], cross_dataset_arm["other_classes"], cross_dataset_arm["accuracy"]) == (
        "two",
        0,
        1,
    )
    assert cross_dataset_arm["samples"] == 24 - query_value(lake, shared_train_count_query, dataset="one")
    assert "macro F1" in format_summary("study", result, {"lake": None})


def test_a_synthetic_study_detects_harmful_renders(lake, tmp_path, tiny_vit):
    for index in range(90):
        is_render = index >= 30
        label, other_label = (("red", "blue"), ("blue", "red"))[index % 2]
        write_file(
            tmp_path / f"{'renders' if is_render else 'real'}/{label}/{index}.png",
            create_image(index, other_label if is_render else label),
        )
    siftlake.ingest(lake, tmp_path / "real", labels="folders")
    siftlake.ingest(lake, tmp_path / "renders", labels="folders", dataset="real", synthetic=True)
    siftlake.embed(lake, encoder=tiny_vit)
    result = siftlake.study(lake, "synthetic")
    assert result.shares[0].score == 1
    assert result.shares[-1].high < 0
    assert result.notes[0].startswith("No fraction")
    assert query_rows(lake, "SELECT (arm->>'share')::DOUBLE FROM studies") == [(0,), (0.1,), (0.25,), (0.5,), (1,)]
    assert "gain in points" in format_summary("study", result, {"lake": None})
