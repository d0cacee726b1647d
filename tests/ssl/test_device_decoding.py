import io

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from siftlake.errors import InvalidImageError
from siftlake.ssl.device_resize import resize_images
from siftlake.ssl.jpeg_header import EncodedJpeg, parse_baseline_jpeg
from siftlake.ssl.precision import select_inference_mode
from siftlake.ssl.spec import DEVICE_INTERPOLATIONS, EncoderSpec
from siftlake.ssl.torch_engine import TorchEngine

SPEC = EncoderSpec("test", 64, (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), "bicubic")
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
for_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])


def encode_photo(seed, size=(200, 150), mode="RGB", file_format="JPEG", orientation=None, **options):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    image, file = Image.fromarray(noise).resize(size).convert(mode), io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    image.save(file, file_format, **options)
    return file.getvalue()


DEVICE_FILES = [
    *(encode_photo(orientation, orientation=orientation) for orientation in range(1, 9)),
    *(encode_photo(10, (131, 177), subsampling=subsampling) for subsampling in ("4:4:4", "4:2:2", "4:2:0")),
    encode_photo(11, mode="L"),
    encode_photo(12, (701, 99)),
    encode_photo(13) + bytes(100),
]
HOST_FILES = [
    encode_photo(20, mode="CMYK"),
    encode_photo(21, progressive=True),
    encode_photo(22, keep_rgb=True),
    encode_photo(23, file_format="PNG"),
    encode_photo(24, file_format="WEBP"),
    encode_photo(25, (40, 30)),
    encode_photo(26, (400, 300)),
    encode_photo(27, (2000, 100)),
]


def create_engine(device):
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, embed_dim=96, num_classes=0)
    return TorchEngine(model.eval(), SPEC, device)


def embed_files(engine, files, prepare, precision="fp32"):
    return np.stack(list(engine.embed(map(prepare, files), precision)))


def test_only_baseline_jpegs_of_moderate_size_are_left_to_the_device():
    assert all(isinstance(SPEC.prepare_for_device(data), EncodedJpeg) for data in DEVICE_FILES)
    assert all(np.array_equal(SPEC.prepare_for_device(data), SPEC.prepare(data)) for data in HOST_FILES)


@pytest.mark.parametrize("length", [0, 2, 100, 1500])
def test_truncated_jpeg_is_rejected_as_on_the_host(length):
    data = encode_photo(0)[:length]
    with pytest.raises(InvalidImageError) as host_error:
        SPEC.prepare(data)
    assert parse_baseline_jpeg(data) is None
    with pytest.raises(InvalidImageError) as device_error:
        SPEC.prepare_for_device(data)
    assert str(device_error.value) == str(host_error.value)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(2, 700), st.binary(min_size=1, max_size=4))
def test_damaged_header_raises_only_invalid_image_error(offset, replacement):
    data = DEVICE_FILES[5][:offset] + replacement + DEVICE_FILES[5][offset + len(replacement) :]
    try:
        image = SPEC.prepare_for_device(data)
    except InvalidImageError:
        return
    assert isinstance(image, EncodedJpeg) or image.shape == (64, 64, 3)


@for_each_device
@pytest.mark.parametrize("interpolation", DEVICE_INTERPOLATIONS)
def test_resize_matches_pillow_for_mixed_sizes(device, interpolation):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (64, 64), (63, 65), (700, 3), *rng.integers(2, 400, (12, 2))]
    images = [rng.integers(0, 256, (*shape, 3), dtype=np.uint8) for shape in shapes]
    resample = Image.Resampling[interpolation.upper()]
    # One pass at a time, because the order that Pillow chooses changes the clipping of white noise.
    narrowed_images = [Image.fromarray(image).resize((64, len(image)), resample) for image in images]
    expected = np.stack([image.resize((64, 64), resample) for image in narrowed_images])
    tensors = [torch.from_numpy(image).permute(2, 0, 1).to(device) for image in images]
    actual = resize_images(tensors, 64, interpolation).permute(0, 2, 3, 1).cpu().numpy()
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max() <= 2
    assert errors.mean() < 0.1


@for_each_device
def test_mixed_batch_has_the_pixels_of_the_host_path(device):
    files = [(DEVICE_FILES + HOST_FILES)[index] for index in np.random.default_rng(0).permutation(22)]
    pixels = create_engine(device).decoder.decode_batch(list(map(SPEC.prepare_for_device, files))).cpu().numpy()
    errors = np.abs(pixels.astype(int) - np.stack(list(map(SPEC.prepare, files))))
    assert errors.mean(axis=(1, 2, 3)).max() < (0.3 if device == "cpu" else 2)  # nvJPEG upsamples chroma differently


@for_each_device
def test_embeddings_keep_their_order_over_many_batches(device):
    engine, files = create_engine(device), DEVICE_FILES + HOST_FILES
    images = list(map(SPEC.prepare, files))
    mode = select_inference_mode(engine, images, list(map(SPEC.prepare_for_device, files)), "auto")
    assert mode.decodes_on_device
    assert engine.can_decode_jpegs == (device == "cuda")
    indices = np.random.default_rng(0).integers(0, len(files), 12 * engine.batch_size + 5)
    vectors = embed_files(engine, [files[index] for index in indices], SPEC.prepare_for_device, mode.precision)
    expected = embed_files(engine, files, SPEC.prepare)
    assert (vectors * expected[indices]).sum(axis=1).min() > 0.999
    assert np.abs(expected[0] @ expected[1:].T).max() < 0.99


@for_each_device
def test_undecodable_jpeg_does_not_affect_its_batch(device):
    engine = create_engine(device)
    inputs = [SPEC.prepare_for_device(data) for data in (DEVICE_FILES[0], HOST_FILES[0])]
    damaged = EncodedJpeg(b"\xff\xd8\xff\xd9", 100, 100, 1)
    vectors = np.stack(list(engine.embed([damaged, *inputs], "fp32")))
    assert damaged.error == "damaged header"
    assert inputs[0].error is None
    assert np.allclose(vectors[1:], embed_files(engine, [DEVICE_FILES[0], HOST_FILES[0]], SPEC.prepare), atol=1e-3)


def test_inaccurate_or_unrequested_device_decoding_is_not_selected():
    engine, images = create_engine("cpu"), list(map(SPEC.prepare, DEVICE_FILES))
    inputs = list(map(SPEC.prepare_for_device, DEVICE_FILES))
    assert not select_inference_mode(engine, images, inputs, "fp32").decodes_on_device
    assert not select_inference_mode(engine, images, inputs[::-1], "auto").decodes_on_device
