import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siftlake.active.context import CandidateSet, ModelPredictions, SelectionContext, compute_margin_uncertainty
from siftlake.active.scene_detection import detect_scenes
from siftlake.active.strategies import STRATEGIES, select_batch
from siftlake.arrays import RegionFeatures, normalise_vectors
from tests.support.basics import create_clustered_vectors


def create_context(vectors, **overrides):
    count = len(vectors)
    default_fields = {
        "covered": np.zeros(count, bool),
        "candidates": np.ones(count, bool),
        "duplicate_groups": np.arange(count),
    }
    return SelectionContext(vectors, **default_fields | overrides)


def select_rows(name, context, count):
    return [pick.row for pick in select_batch(STRATEGIES[name], context, count, 0)]


def create_predictions(probabilities):
    probabilities = np.asarray(probabilities, np.float32)
    return ModelPredictions(
        compute_margin_uncertainty(probabilities), list("abcdefghij"[: probabilities.shape[1]]), probabilities
    )


def extract_fake_regions(rows):
    image_indices = np.repeat(np.arange(len(rows)), rows % 3)
    return RegionFeatures(
        image_indices,
        image_indices % 2,
        np.full(len(image_indices), 0.5, np.float32),
        create_clustered_vectors(len(image_indices))[0],
    )


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
@settings(max_examples=60)
@given(count=st.integers(0, 45), budget=st.integers(0, 50), seed=st.integers(0, 99), model_index=st.integers(0, 3))
def test_strategy_contract(strategy, count, budget, seed, model_index):
    rng = np.random.default_rng(seed)
    duplicate_groups, uncertainty = rng.integers(0, max(1, count), count), rng.random(count).astype(np.float32)
    vectors = create_clustered_vectors(count, seed=seed)[0][duplicate_groups]
    covered, candidates = rng.random(count) < 0.2, rng.random(count) < 0.8
    predictions = [
        None,
        ModelPredictions(uncertainty),
        ModelPredictions(uncertainty, ["a", "b"], extract_regions=extract_fake_regions),
        create_predictions(rng.dirichlet([1] * 3, count)),
    ]
    scenes = rng.integers(0, 4, count) if seed % 2 else None
    context = SelectionContext(
        vectors,
        covered,
        candidates,
        duplicate_groups,
        scenes,
        None,
        [1, 9, 30] * (model_index == 3),
        predictions[model_index],
    )
    picks = select_batch(strategy, context, budget, seed)
    rows = [pick.row for pick in picks]
    eligible_groups = set(duplicate_groups[candidates]) - set(duplicate_groups[covered])
    assert len(rows) == len(set(duplicate_groups[rows])) == min(budget, len(eligible_groups))
    assert set(duplicate_groups[rows]) <= eligible_groups
    assert candidates[rows].all()
    assert all(pick.reason for pick in picks)
    assert select_batch(strategy, context, budget, seed) == picks


@pytest.mark.parametrize("name", ["herding", "k-center", "typiclust"])
def test_diversity_strategies_select_the_unlabelled_cluster(name):
    vectors, classes = create_clustered_vectors(400)
    assert classes[select_rows(name, create_context(vectors, covered=np.arange(400) < 3), 1)] == [3]


def test_herding_without_labels_selects_one_sample_per_cluster():
    vectors, classes = create_clustered_vectors(1000, classes=10)
    assert sorted(classes[select_rows("herding", create_context(vectors), 10)]) == list(range(10))


@pytest.mark.parametrize("name", ["herding", "margin", "entropy", "badge"])
def test_model_based_strategies_select_uncertain_samples(name):
    vectors, classes = create_clustered_vectors(400)
    predictions = create_predictions(np.where(classes[:, None] == 2, [0.55, 0.45], [0.99, 0.01]))
    context = create_context(vectors, covered=np.arange(400) < 4, class_counts=[2, 2], predictions=predictions)
    assert list(classes[select_rows(name, context, 6)]).count(2) >= 5


@pytest.mark.parametrize("name", ["herding", "rare"])
def test_class_with_few_labels_gets_most_picks(name):
    vectors, classes = create_clustered_vectors(400)
    predictions = create_predictions(0.01 + 0.96 * np.eye(4)[classes])
    context = create_context(
        vectors, covered=np.arange(400) < 4, class_counts=[200, 200, 12, 200], predictions=predictions
    )
    assert list(classes[select_rows(name, context, 6)]).count(2) >= 4


def test_herding_spreads_a_batch_over_predicted_classes_of_unequal_size():
    vectors, clusters = create_clustered_vectors(800, classes=40)
    classes = (clusters < 8).astype(int)
    predictions = create_predictions(0.05 + 0.9 * np.eye(2)[classes])
    context = create_context(vectors, class_counts=[1, 1], predictions=predictions)
    assert np.bincount(classes[select_rows("herding", context, 12)]).min() >= 5


def test_herding_with_one_known_class_explores_a_tiny_cluster():
    vectors, classes = create_clustered_vectors(2000, classes=2)
    vectors = np.concatenate([vectors[classes == 0], vectors[classes == 1][:1]])
    assert 1000 in select_rows("herding", create_context(vectors, covered=np.arange(1001) < 5, class_counts=[5]), 2)


def test_first_round_on_a_homogeneous_pool_includes_its_rare_outliers():
    vectors = 1 + 0.3 * np.random.default_rng(0).normal(size=(500, 16))
    vectors[:3, :3] -= 8 * np.eye(3)
    assert {0, 1, 2} <= set(select_rows("herding", create_context(normalise_vectors(vectors.astype(np.float32))), 10))


def test_shortlist_multiplicities_sum_to_the_pool_size():
    context, weights = (
        create_context(np.ones((40_000, 1), np.float32)),
        np.where(np.arange(40_000) < 300, 1000, 1).astype(np.float32),
    )
    rows, multiplicities = CandidateSet(context).sample_shortlist(10, np.random.default_rng(0), weights)
    assert len(rows) < 5000
    assert set(range(300)) <= set(rows)
    assert multiplicities.sum() == pytest.approx(40_000, rel=0.05)


def test_long_near_duplicate_chain_allows_several_picks():
    angles = np.linspace(0, 3, 300)
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    selected_angles = np.sort(
        angles[select_rows("herding", create_context(vectors, duplicate_groups=np.zeros(300, int)), 50)]
    )
    assert len(selected_angles) > 3
    assert np.cos(np.diff(selected_angles)).max() < 0.95


@pytest.mark.parametrize("name", STRATEGIES)
def test_batch_is_spread_evenly_over_scenes_regardless_of_uncertainty(name):
    vectors, classes = create_clustered_vectors(300, classes=6, noise=0.1)
    scenes = detect_scenes(vectors, [np.argsort(classes, kind="stable")])
    assert len(set(scenes)) == 6
    predictions = create_predictions(np.where(classes[:, None] == 2, [0.5, 0.5], [1, 0]))
    rows = select_rows(name, create_context(vectors, scenes=scenes, class_counts=[20, 20], predictions=predictions), 12)
    assert np.bincount(classes[rows]).tolist() == [2] * 6


def test_one_rare_object_outweighs_many_objects_of_a_labelled_class():
    """Image 0 is labelled. Image 7 has one object of a new class; the others have ten like image 0."""

    def extract_regions(rows):
        image_indices = np.repeat(np.arange(len(rows)), np.where(rows == 7, 1, 10))
        class_indices = (rows[image_indices] == 7).astype(int)
        noise = np.random.default_rng(0).normal(0, 0.01, (len(image_indices), 8))
        return RegionFeatures(
            image_indices,
            class_indices,
            np.full(len(image_indices), 0.5, np.float32),
            normalise_vectors(np.eye(8)[class_indices] + noise),
        )

    predictions = ModelPredictions(np.ones(9, np.float32), ["cell", "parasite"], extract_regions=extract_regions)
    context = create_context(create_clustered_vectors(9)[0], covered=np.arange(9) == 0, predictions=predictions)
    assert select_batch(STRATEGIES["herding"], context, 1, 0) == [(7, "the model is unsure of parasite in 1 place")]
