"""`propose --from classes`, and how labels overrule it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import siftlake
from siftlake import SiftlakeError
from siftlake.active.zero_shot import combine_with_probe, fit_zero_shot_weight
from tests.support.basics import query_rows, query_value
from tests.support.clustered_lake import CLASS_NAMES, add_images, import_labels, query_image_numbers
from tests.support.text_model import save_text_model


@given(st.integers(0, 1000))
def test_weight_is_high_for_informative_scores_and_low_for_random_ones(seed):
    rng = np.random.default_rng(seed)
    labels, noise = rng.integers(5, size=60), rng.normal(size=(60, 5)).astype(np.float32)
    assert fit_zero_shot_weight(noise + 4 * (labels[:, None] == np.arange(5)), labels) > 0.7
    assert fit_zero_shot_weight(5 * noise, labels) <= 0.1


def test_class_without_labels_can_still_be_predicted():
    logits = np.array([[0, 0, 4], [0, 0, 0]], np.float32)
    probabilities = combine_with_probe(logits, np.array([[0.6, 0.4], [0.1, 0.9]]), np.array([0, 1]))
    assert probabilities.argmax(axis=1).tolist() == [2, 1]


def test_zero_shot_seeds_the_first_round_and_labels_overrule_it(lake, tmp_path):
    add_images(lake, tmp_path / "images", 150)
    save_text_model(tmp_path / "siglip", CLASS_NAMES)  # with random weights, so it knows nothing
    options = {"prompt": "{label}", "text_model": tmp_path / "siglip"}
    with pytest.raises(SiftlakeError, match="at least two classes"):
        siftlake.propose(lake, **options)
    result = siftlake.propose(lake, ", ".join(CLASS_NAMES), **options)
    assert (result.current, list(result.classes), sum(result.classes.values())) == (True, list(CLASS_NAMES), 150)
    assert (
        dict(query_rows(lake, "SELECT label, count(*) FROM predictions GROUP BY 1")).items() <= result.classes.items()
    )
    assert query_value(lake, "SELECT count(*) FROM labels") == 0

    siftlake.select(lake, 18)
    siftlake.select(lake, 2, where="split = 'val'")
    queue = "queue JOIN samples ON id = sample_id"
    assert set(query_rows(lake, f"SELECT split = 'train', suggestion IS NOT NULL FROM {queue}")) == {
        (True, True),
        (False, False),
    }
    import_labels(lake, {number: number for number in query_image_numbers(lake, "SELECT sample_id FROM queue")})
    siftlake.select(lake, 20)
    suggestions = query_rows(lake, f"SELECT path, suggestion FROM {queue} WHERE split = 'train'")
    assert np.mean([label == CLASS_NAMES[int(path[:3]) % 3] for path, label in suggestions]) > 0.9

    trained = siftlake.train(lake, minutes=0)
    repeated = siftlake.propose(lake, **options)
    assert (trained.current, repeated.current, repeated.compared) == (True, False, trained.trained_on)
    assert repeated.agreed < 0.7 * repeated.compared
    assert query_rows(lake, "SELECT DISTINCT model FROM predictions") == [(trained.model,)]
