"""Metrics, thresholds, the probe and the error check of tags, on arrays."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score

from siftlake.curation.tag_issues import estimate_tag_errors
from siftlake.training.inference.temporal_smoothing import find_tag_segments
from siftlake.training.metrics import tagging
from siftlake.training.runtime import ModelConfig
from siftlake.training.trainers.tag_probe import fit_tag_probe, predict_audit_logits
from tests.support.tagged_lake import create_tag_vectors


def test_metrics_equal_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    targets = (rng.random((200, 4)) < [0.5, 0.2, 0.05, 0.9]).astype(np.int8)
    probabilities = (0.3 * targets + 0.7 * rng.random(targets.shape)).round(1).astype(np.float32)  # with ties
    thresholds = [0.55, 0.35, 0.75, 0.15]
    config = ModelConfig("tag", list("abcd"), (1, 1), (1, 1), thresholds=thresholds)
    records = [
        tagging.compute_sample_metrics(target, config.decode_outputs([row[None]], (1, 1)), config)
        for target, row in zip(targets, probabilities, strict=True)
    ]
    score = tagging.compute_score(records, np.arange(200), config, -1)
    predicted = probabilities >= thresholds
    assert score.map == pytest.approx(average_precision_score(targets, probabilities))
    assert score.macro_f1 == pytest.approx(f1_score(targets, predicted, average="macro"))
    assert score.micro_f1 == pytest.approx(f1_score(targets, predicted, average="micro"))
    assert score.exact_match == (predicted == targets).all(axis=1).mean()
    assert score.low < score.macro_f1 < score.high
    subset_map = tagging.build_map_metric(records, config).compute(np.arange(200) < 120)
    assert subset_map == pytest.approx(average_precision_score(targets[:120], probabilities[:120]))


def test_each_tag_gets_the_threshold_that_separates_it():
    targets = np.tile([[1, 1, 0], [0, 0, 0]], (200, 1))
    probabilities = np.where(targets, [0.2, 0.99, 0], [0.01, 0.75, 0.1]).astype(np.float32)
    low, high, unseen = tagging.fit_thresholds(targets, probabilities)
    assert 0.01 < low < 0.2 and 0.75 < high < 0.99 and 0 < unseen < 1


def test_the_probe_ignores_unknown_values():
    is_tagged = np.random.default_rng(0).random((400, 3)) < [0.5, 0.3, 0.05]
    vectors, targets = create_tag_vectors(is_tagged), is_tagged.astype(np.int8)
    targets[np.flatnonzero(is_tagged[:, 1])[10:], 1] = -1
    probe = fit_tag_probe(vectors[:300], targets[:300], np.arange(300), seed=0)
    assert (probe.predict_tags(vectors[300:]) == is_tagged[300:]).mean() > 0.98


def test_planted_errors_are_found_and_a_random_tag_is_not_checked():
    rng = np.random.default_rng(0)
    is_tagged = rng.random((400, 5)) < 0.3
    vectors = create_tag_vectors(is_tagged[:, :4])
    is_wrong = (rng.random(is_tagged.shape) < 0.03) & (np.arange(5) < 4)
    is_given, is_trainable = is_tagged ^ is_wrong, np.arange(400) < 320
    logits = predict_audit_logits(vectors, is_given, np.arange(400), is_trainable, seed=0)
    errors = estimate_tag_errors(logits, is_given, is_trainable)
    assert errors.is_unrecognised.tolist() == [False] * 4 + [True]
    assert f1_score(is_wrong.ravel(), errors.probabilities.ravel() > 0.5) > 0.95


def test_the_segments_of_tags_overlap():
    probabilities = np.array([[0.9, 0.1]] * 3 + [[0.9, 0.4]] * 4 + [[0.1, 0.4]] * 3, np.float32)
    segments = find_tag_segments(np.arange(10.0), 10, probabilities, np.array([0.5, 0.3], np.float32), 1)
    assert [segment[:3] for segment in segments] == [(0, 7, 0), (3, 10, 1)]
