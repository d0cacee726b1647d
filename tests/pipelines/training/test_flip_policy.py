"""The flip augmentations that `train` and `pretrain` choose from the labelled data."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import siftlake
from siftlake.engine.augmentation import AugmentationPreset, generate_views
from siftlake.training.data.view_loader import ViewLoader
from tests.support.basics import write_file
from tests.support.glyphs import draw_scene


def ingest_scenes(lake, directory, pair, image_count):
    """Ingest a COCO data set whose class names do not indicate an orientation."""
    images, annotations = [], []
    for index in range(image_count):
        pixels, boxes, _ = draw_scene(pair, index)
        write_file(directory / f"{index}.png", Image.fromarray(pixels))
        images.append({"id": index, "file_name": f"{index}.png", "height": 64, "width": 128})
        for x1, y1, x2, y2, class_id, _ in boxes.astype(int).tolist():
            box = {"image_id": index, "category_id": class_id, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            annotations.append(box | {"id": len(annotations)})
    categories = [{"id": 0, "name": "first"}, {"id": 1, "name": "second"}]
    write_file(
        directory / "boxes.json", json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    siftlake.ingest(lake, directory)


@pytest.mark.long
@pytest.mark.parametrize(
    ("pair", "image_count", "flips_option", "expected_flips", "expected_note"),
    [
        ("6 and 9", 30, None, (False, False), "vertical off, because flipped examples of"),
        ("east and west", 30, None, (False, True), "; vertical on"),
        ("unoriented", 30, None, (True, True), "horizontal and vertical on, as no orientation"),
        ("unoriented", 5, None, (False, False), "too few labelled examples"),
        ("6 and 9", 8, True, (True, True), "on, as requested"),
        ("unoriented", 8, False, (False, False), "off, as requested"),
    ],
)
def test_train_uses_the_flips_that_its_summary_states(
    lake, tmp_path, tiny_cnn, monkeypatch, pair, image_count, flips_option, expected_flips, expected_note
):
    ingest_scenes(lake, tmp_path / "scenes", pair, image_count)
    siftlake.embed(lake, encoder=tiny_cnn)
    siftlake.split(lake, val=0, test=0)
    used_flips = set()
    sample_views = ViewLoader.sample_views
    monkeypatch.setattr(
        ViewLoader, "sample_views", lambda self, *args: used_flips.add(self.dataset.flips) or sample_views(self, *args)
    )
    result = siftlake.train(lake, epochs=1, size=64, flips=flips_option)
    assert used_flips == {expected_flips}
    assert [note for note in result.notes if note.startswith("Flips: ") and expected_note in note]


def test_pretrain_drops_the_flips_that_boxes_rule_out_unless_a_preset_is_named(lake, tmp_path, tiny_cnn):
    ingest_scenes(lake, tmp_path / "scenes", "b and d", 30)
    siftlake.embed(lake, encoder=tiny_cnn)
    options = {"backbone": tiny_cnn, "epochs": 1, "size": 32}
    decision = siftlake.pretrain(lake, **options).learned.flip_decision
    assert decision.startswith("Flips: horizontal") and " on," not in decision
    assert siftlake.pretrain(lake, preset="overhead", **options).learned.flip_decision is None


@pytest.mark.parametrize("flips", [(), ("horizontal",), ("vertical",)])
def test_pretraining_views_apply_only_the_flips_of_their_preset(flips):
    torch.manual_seed(0)
    ramp = torch.tensor(np.indices((16, 16)).sum(axis=0) / 30).float().expand(64, 3, -1, -1)
    batch = generate_views(ramp, AugmentationPreset(0.5, 0, flips=flips), 16, (0.5, 1))
    assert bool((batch[:, 0, 0, 0] > batch[:, 0, 0, -1]).any()) == ("horizontal" in flips)
    assert bool((batch[:, 0, 0, 0] > batch[:, 0, -1, 0]).any()) == ("vertical" in flips)
