import pytest
import torch
from lightly.loss import NTXentLoss

from siftlake.engine import devices
from siftlake.engine.augmentation import generate_views
from siftlake.engine.augmentation_presets import PRESETS
from siftlake.engine.devices import DeviceConfig, use_seed
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.ssl.methods import METHODS, ContrastiveLoss
from tests.ssl.test_pretraining import create_module
from tests.support.meta_device import assert_static_step


@pytest.mark.parametrize(("method", "preset"), list(zip(METHODS, [*PRESETS] * 2, strict=False)))
def test_step_of_each_method_is_static(tiny_cnn, tmp_path, method, preset):
    module = create_module(tiny_cnn, method, tmp_path)
    module.preset = PRESETS[preset]
    assert_static_step(module)


def test_first_phase_is_static_for_transformer_with_images_that_exceed_device_memory(tiny_vit, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "MAX_HOST_DATA_BYTES", 1000)
    module = create_module(tiny_vit, "swav", tmp_path)
    module.head_warmup_fraction = 0.05
    module.upload_data(torch.device("meta"))
    assert module.device_pixels is None
    assert_static_step(module, schedule_fraction=0)


def test_uploaded_images_are_not_checkpointed(tiny_cnn, tmp_path):
    module = create_module(tiny_cnn, "simclr", tmp_path)
    module.upload_data(torch.device("meta"))
    assert module.device_pixels.shape == (64, 32, 32, 3)
    assert "device_pixels" not in module.state_dict()


@pytest.mark.parametrize("batch_size", [1, 2, 17])
def test_contrastive_loss_and_gradient_match_lightly(batch_size):
    projections = torch.randn(2, batch_size, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual, expected = ContrastiveLoss(0.2)(*projections), NTXentLoss(0.2)(*projections)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, projections), torch.autograd.grad(expected, projections))


@pytest.mark.parametrize("preset", ["photo", "overhead"])
def test_half_precision_views_are_within_one_pixel_level(preset):
    images, views = torch.rand(16, 3, 24, 24, generator=torch.Generator().manual_seed(0)), []
    for dtype in (torch.float32, torch.float16):
        with use_seed(0):
            views.append(generate_views(images.to(dtype), PRESETS[preset], 16, (0.2, 1)))
    assert views[1].dtype == torch.float16
    assert (views[0] - views[1]).abs().max() < 1 / 255


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_graph_trains_each_method(tiny_cnn, tmp_path, method):
    module, schedule = create_module(tiny_cnn, method, tmp_path), Schedule(50, 32, validation_count=4)
    state = fit_module(module, schedule, DeviceConfig("cuda"), tmp_path / "checkpoint.pt", "")
    assert state.captured_steps > 85
    assert state.curve[-1]["loss"] < min(state.curve[0]["loss"], 0.9 * state.curve[-1]["chance"])
