import numpy as np
import pytest

from siftlake.synthetic.augmentation import MAX_VARIANTS_PER_SOURCE, augment_image
from siftlake.synthetic.requests import GenerationRequest


@pytest.mark.parametrize(("height", "width"), [(9, 9), (5, 40), (33, 17)])
def test_variants_are_distinct_and_reproducible_and_keep_the_resolution(height, width):
    source = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    requests = [GenerationRequest(0, "a", 3, 3, variant, variant) for variant in range(MAX_VARIANTS_PER_SOURCE)]
    variants = [augment_image(source, request) for request in requests]
    assert {variant.shape for variant in variants} == {(height, width, 3), (width, height, 3)}
    assert len({image.tobytes() for image in (source, *variants)}) == 1 + len(variants)
    np.testing.assert_array_equal(augment_image(source, requests[-1]), variants[-1])
