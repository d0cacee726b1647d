"""`search` with a PIL image, an array or a vector."""

import numpy as np
import pytest
import torch

import siftlake
from siftlake import SiftlakeError
from tests.support.basics import create_class_directories, create_image, query_value


def test_every_form_of_an_image_finds_it(lake, tmp_path, tiny_vit):
    siftlake.ingest(lake, create_class_directories(tmp_path / "photos", 3))
    siftlake.embed(lake, encoder=tiny_vit)
    image = create_image(1002, "green")
    pixels = np.array(image)
    vector = query_value(
        lake, "SELECT vector FROM embeddings JOIN samples ON id = sample_id WHERE path = 'green/002.png'"
    )
    images = [image, image.convert("RGBA"), pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255]
    for query in [*images, vector, vector.to_list(), 7 * vector.to_numpy()[None]]:
        match = siftlake.search(lake, query, n=1).matches[0]
        assert (match.path, match.similarity) == ("green/002.png", pytest.approx(1, abs=0.02))
    for query, message in (
        (np.ones(5), "5 dimensions"),
        (np.zeros(96), "zero or not finite"),
        (np.ones((5, 6, 7)), r"shape \(5, 6, 7\)"),
        ([[1], [1, 2]], "not an array"),
        ({"a": 1}, "This dict cannot"),
        (b"text", "The image cannot be used"),
    ):
        with pytest.raises(SiftlakeError, match=message):
            siftlake.search(lake, query)
