import numpy as np
import pytest

from siftlake.arrays import assign_grouped_folds, normalise_vectors
from siftlake.curation.annotators import compute_consensus, estimate_annotator_quality
from siftlake.curation.drift import measure_class_shift, measure_separability
from siftlake.curation.label_issues import estimate_label_posteriors
from siftlake.curation.model_errors import separate_model_errors
from siftlake.curation.noise_model import Votes
from siftlake.curation.noise_prior import estimate_empirical_prior
from siftlake.curation.out_of_fold import FeatureMap, OutOfFoldRidge
from tests.support.basics import create_clustered_vectors


def create_votes(*annotator_labels):
    count = len(annotator_labels[0])
    labels = np.concatenate(annotator_labels)
    return Votes(np.arange(len(labels)) % count, np.arange(len(labels)) // count, labels, (count, labels.max() + 1))


def estimate_error_probabilities(vectors, labels, groups=None, **sources):
    rows = np.arange(len(labels))
    posteriors = estimate_label_posteriors(
        vectors, create_votes(labels), rows if groups is None else groups, rows >= 0, 0, **sources
    )
    return 1 - posteriors.probabilities[rows, labels]


def flip_labels(labels, error_rate, seed):
    rng, class_count = np.random.default_rng(seed), labels.max() + 1
    return (labels + (rng.random(len(labels)) < error_rate) * rng.integers(1, class_count, len(labels))) % class_count


def test_flipped_labels_are_flagged_and_clean_labels_are_not():
    vectors, labels = create_clustered_vectors(400)
    assert estimate_error_probabilities(vectors, labels).max() < 0.5
    labels[:20] = (labels[:20] + 1) % 4
    assert set(np.flatnonzero(estimate_error_probabilities(vectors, labels) > 0.5)) == set(range(20))


@pytest.mark.parametrize("error_rate", [0.1, 0.35])
def test_error_probabilities_are_calibrated(error_rate):
    vectors, true_labels = create_clustered_vectors(2000, noise=1.6)
    labels = flip_labels(true_labels, error_rate, 1)
    probabilities, is_wrong = estimate_error_probabilities(vectors, labels), labels != true_labels
    assert probabilities.mean() == pytest.approx(is_wrong.mean(), rel=0.25)
    assert is_wrong[probabilities > 0.9].mean() > 0.85
    assert is_wrong[probabilities < 0.1].mean() < 0.03
    is_flagged = probabilities > 0.5
    assert probabilities[is_flagged].mean() == pytest.approx(is_wrong[is_flagged].mean(), abs=0.1)


@pytest.mark.parametrize("class_count", [2, 6])
def test_small_clean_sets_with_overlapping_classes_have_few_flags(class_count):
    datasets = (create_clustered_vectors(120, class_count, noise=2, seed=seed) for seed in range(5))
    assert np.mean([estimate_error_probabilities(*dataset) > 0.5 for dataset in datasets]) <= 0.01


def test_model_errors_between_similar_classes_are_not_flagged_but_labels_of_unrelated_classes_are():
    rng, true_labels = np.random.default_rng(0), np.arange(1200) % 12
    apparent_labels = np.where(
        rng.random(1200) < 0.1, true_labels ^ 1, true_labels
    )  # classes 2k and 2k + 1 are similar
    family_centres, class_offsets = rng.normal(size=(6, 32)), 0.3 * rng.normal(size=(12, 32))
    vectors = family_centres[true_labels // 2] + class_offsets[apparent_labels] + rng.normal(size=(1200, 32))
    labels = true_labels.copy()
    labels[:60] = (labels[:60] + 2 * rng.integers(1, 6, 60)) % 12
    is_flagged = estimate_error_probabilities(normalise_vectors(vectors), labels) > 0.5
    assert is_flagged[:60].mean() > 0.9
    assert is_flagged[60:].mean() < 0.01


@pytest.mark.parametrize("class_count", [2, 3, 40])
def test_separating_model_errors_keeps_distributions_and_never_adds_noise(class_count):
    rng = np.random.default_rng(class_count)
    probabilities = rng.dirichlet(np.full(class_count, 0.3), 200).astype(np.float32) + 1e-20
    confusion = 0.7 * np.eye(class_count) + 0.3 * rng.dirichlet(np.ones(class_count), class_count)
    log_probabilities, noise = separate_model_errors(np.log(probabilities), confusion)
    assert np.exp(log_probabilities).sum(axis=1) == pytest.approx(1, abs=1e-4)
    assert noise.sum(axis=1) == pytest.approx(1)
    assert noise.min() > 0
    assert (noise.diagonal() >= confusion.diagonal()).all()


def test_empirical_prior_is_concentrated_only_for_uniform_noise():
    uniform_counts = 170 * np.eye(6) + 5
    swap_counts = 170 * np.eye(6) + 30 * np.roll(np.eye(6), 1, axis=1)
    uniform_prior, swap_prior = map(estimate_empirical_prior, (uniform_counts, swap_counts))
    assert uniform_prior.sum() > 100 * swap_prior.sum()
    assert 1 - uniform_prior.trace() / uniform_prior.sum() == pytest.approx(25 / 200, abs=0.005)


def test_better_encoder_or_network_corrects_a_weak_encoder_and_useless_ones_do_not_harm():
    weak_vectors, true_labels = create_clustered_vectors(400, noise=3.5)
    strong_vectors, _ = create_clustered_vectors(400, noise=1, seed=1)
    labels = flip_labels(true_labels, 0.15, 1)
    one_hot = np.eye(4, dtype=np.float32)

    def count_mistakes(vectors, **sources):
        is_flagged = estimate_error_probabilities(vectors, labels, **sources) > 0.5
        return (is_flagged != (labels != true_labels)).sum()

    mistake_count = count_mistakes(weak_vectors)
    assert count_mistakes(weak_vectors, other_vectors=[strong_vectors]) < mistake_count / 4
    assert count_mistakes(weak_vectors, predictions=one_hot[true_labels]) < mistake_count / 4
    random_vectors = np.random.default_rng(0).normal(size=(400, 16))
    assert count_mistakes(strong_vectors, other_vectors=[random_vectors]) <= count_mistakes(strong_vectors) + 1
    assert count_mistakes(strong_vectors, predictions=one_hot[labels]) == count_mistakes(strong_vectors)


def test_test_labels_affect_no_other_score():
    vectors, true_labels = create_clustered_vectors(200, noise=1.5)
    is_trainable, groups = np.arange(200) >= 40, np.arange(200) // 2
    labels = flip_labels(true_labels, 0.1, 0)
    before, after = (
        estimate_label_posteriors(vectors, create_votes(values), groups, is_trainable, 0).probabilities[is_trainable]
        for values in (labels, np.where(is_trainable, labels, 0))
    )
    assert after == pytest.approx(before, abs=1e-4)


@pytest.mark.parametrize("offset", [0, 0.3])
def test_rare_class_that_resembles_a_common_class_is_not_flagged(offset):
    vectors, labels = create_clustered_vectors(900, classes=2, noise=1)
    labels[:30:2] = 2
    vectors[labels == 2, 0] += offset
    assert (estimate_error_probabilities(vectors, labels)[labels == 2] > 0.5).sum() <= 1


def test_unanimous_group_outweighs_a_model_that_cannot_recognise_its_class():
    vectors, labels = create_clustered_vectors(80, classes=2)
    labels[labels == 1] = np.where(np.arange(40) < 12, 2, 1)  # class 2 has the same distribution as class 1
    vectors, labels = vectors.repeat(4, axis=0), labels.repeat(4)
    labels[0] = 1
    assert set(np.flatnonzero(estimate_error_probabilities(vectors, labels, np.arange(320) // 4) > 0.5)) == {0}


def test_mislabelled_group_is_flagged_despite_agreeing_with_itself():
    vectors, labels = (array.repeat(5, axis=0) for array in create_clustered_vectors(100))
    labels[:5] = 1
    assert set(np.flatnonzero(estimate_error_probabilities(vectors, labels, np.arange(500) // 5) > 0.5)) == set(
        range(5)
    )


def test_unfitted_labels_and_own_fold_do_not_affect_scores():
    vectors, labels = create_clustered_vectors(300, noise=1.5)
    is_fitted, folds = np.arange(300) >= 60, assign_grouped_folds(labels, np.arange(300), 0)
    ridge, targets = (
        OutOfFoldRidge(FeatureMap.from_vectors(vectors), folds, is_fitted),
        np.eye(4, dtype=np.float32)[labels],
    )
    changed = targets.copy()
    changed[~is_fitted] = 0
    assert np.array_equal(ridge.predict(targets), ridge.predict(changed))
    changed[folds == 0] = 0
    assert ridge.predict(changed)[folds == 0] == pytest.approx(ridge.predict(targets)[folds == 0], abs=1e-5)


def test_consensus_beats_majority_vote_and_annotator_quality_is_recovered():
    vectors, true_labels = create_clustered_vectors(900, noise=1.5)
    votes = create_votes(
        *(flip_labels(true_labels, error_rate, seed) for seed, error_rate in enumerate((0.1, 0.3, 0.6)))
    )
    posteriors = estimate_label_posteriors(vectors, votes, np.arange(900), np.ones(900, bool), 0)
    consensus = compute_consensus(posteriors.probabilities, votes)
    assert (consensus.label != true_labels).mean() < (votes.compute_counts().argmax(axis=1) != true_labels).mean() / 2
    assert votes.compute_counts()[np.arange(900), consensus.label].all()
    assert estimate_annotator_quality(posteriors.probabilities, votes).quality == pytest.approx(
        [0.9, 0.7, 0.4], abs=0.05
    )


@pytest.mark.parametrize("seed", range(3))
def test_drift_is_detected_only_after_a_shift(seed):
    vectors, labels = create_clustered_vectors(400, noise=1, seed=seed)
    rows = np.random.default_rng(seed).permutation(400)
    query_rows, reference_rows = rows[:60], rows[60:]
    assert not measure_separability(vectors, np.arange(400), query_rows, reference_rows, 0)[1]
    assert not measure_class_shift(labels[query_rows], labels[reference_rows], 400)[1]
    vectors[query_rows, :4] += 0.15
    assert measure_separability(vectors, np.arange(400), query_rows, reference_rows, 0)[1]
    assert measure_class_shift(labels[query_rows] % 2, labels[reference_rows], 400) == (
        pytest.approx(0.5, abs=0.1),
        True,
    )
