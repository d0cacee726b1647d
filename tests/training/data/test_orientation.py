import numpy as np
import pytest

from siftlake.budget import TimeBudget
from siftlake.training.data.flip_decision import decide_flips
from siftlake.training.data.labelled_patches import collect_patches
from siftlake.training.data.orientation import find_orientation
from tests.support.glyphs import draw_scene, generate_examples


def get_enabled_flips(task, examples, flips=("horizontal", "vertical")):
    patches = collect_patches(task, [f"class {index}" for index in range(20)], examples)
    return [flip for flip, reason in decide_flips(patches, flips, None, TimeBudget(None)).items() if reason is None]


@pytest.mark.parametrize("task", ["classify", "detect", "segment"])
@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        ("6 and 9", []),
        ("b and d", []),
        ("p and q", []),
        ("east and west", ["vertical"]),
        ("north and south", ["horizontal"]),
        ("unoriented", ["horizontal", "vertical"]),
    ],
)
def test_only_flips_that_preserve_every_class_are_enabled(task, pair, expected):
    assert get_enabled_flips(task, generate_examples(task, pair, 24)) == expected


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_mirror_images_at_arbitrary_angles_disable_both_flips(task):
    assert get_enabled_flips(task, generate_examples(task, "chiral", 64)) == []


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_classes_defined_by_position_disable_the_flip_along_that_axis(task):
    assert get_enabled_flips(task, generate_examples(task, "unoriented", 24, shuffle=False)) == ["vertical"]


def test_a_single_oriented_class_disables_the_flip():
    scenes = [draw_scene("east and west", seed) for seed in range(24)]
    examples = [(pixels, boxes[boxes[:, 4] == 0], index) for index, (pixels, boxes, _) in enumerate(scenes)]
    assert get_enabled_flips("detect", examples) == ["vertical"]


def test_one_oriented_pair_among_unoriented_classes_disables_the_flips():
    examples = list(generate_examples("classify", "b and d", 40))
    for seed in range(1, 6):
        unoriented_examples = generate_examples("classify", "unoriented", 40, seed)
        examples += [
            (pixels, class_id + 2 * seed, index + 100 * seed) for pixels, class_id, index in unoriented_examples
        ]
    assert get_enabled_flips("classify", examples) == []


def test_copies_within_a_group_are_no_evidence_of_an_orientation():
    examples = [example for example in generate_examples("classify", "unoriented", 24) for _ in range(5)]
    assert get_enabled_flips("classify", examples) == ["horizontal", "vertical"]


def test_stripe_directions_disable_only_the_diagonal_flip():
    rng = np.random.default_rng(0)
    waves = [np.sin(np.indices((32, 32))[index % 2] * rng.uniform(0.6, 1.4) + rng.uniform(0, 6)) for index in range(40)]
    images = [np.uint8(128 + 50 * wave[..., None] + rng.normal(0, 10, (32, 32, 3))) for wave in waves]
    examples = [(image, index % 2, index) for index, image in enumerate(images)]
    assert get_enabled_flips("classify", examples, ["horizontal", "vertical", "diagonal"]) == ["horizontal", "vertical"]


def test_a_class_difference_is_detected_among_features_that_the_flip_changes_at_random():
    patches = collect_patches("classify", ["b", "d"], generate_examples("classify", "unoriented", 128))
    original, flipped = np.random.default_rng(0).normal(size=(2, 128, 20)).astype(np.float32)
    assert find_orientation(patches, original, flipped) is None
    original[:, 0] = 2 * patches.class_ids - 1
    flipped[:, 0] = -original[:, 0]
    assert find_orientation(patches, original, flipped).class_ids == [0, 1]
