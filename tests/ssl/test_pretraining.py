import numpy as np
import pytest
import torch

from siftlake.engine.augmentation_presets import PRESETS
from siftlake.engine.devices import DeviceConfig
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.ssl.backbone import Backbone
from siftlake.ssl.methods import METHODS
from siftlake.ssl.pretraining import PretrainingModule, detect_collapse

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))
NORMAL_METRICS = {"loss": 2, "chance": 4, "spread": 0.7, "dimensions": 12, "prototype_use": 0.9}


def create_module(model, method, directory, learning_rate=3e-3):
    """Return a module with 64 striped images, each with its own pair of colours."""
    torch.manual_seed(0)
    colours = np.random.default_rng(0).integers(0, 256, (64, 2, 3), np.uint8)
    images = load_or_write_rows(
        directory / "images.raw", enumerate(colours[:, np.indices((32, 32)).sum(axis=0) // 4 % 2])
    )
    return PretrainingModule(Backbone(str(model), scratch=True), method, images, PRESETS["photo"], learning_rate)


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_reduces_loss_below_chance(tiny_cnn, tmp_path, method, device):
    state = fit_module(
        create_module(tiny_cnn, method, tmp_path),
        Schedule(20, 32, validation_count=4),
        DeviceConfig(device),
        tmp_path / "checkpoint.pt",
        "",
    )
    first, *_, last = state.curve
    assert state.failure is None
    assert last["loss"] < min(first["loss"], 0.9 * last["chance"])


def test_swav_freezes_prototypes_initially_and_queues_embeddings(tiny_vit, tmp_path):
    swav = create_module(tiny_vit, "swav", tmp_path)
    for schedule_fraction, has_gradient in ((0.0, False), (0.5, True)):
        swav.enter_phase(schedule_fraction)
        swav(swav.load_batch(np.arange(8), None), torch.tensor(schedule_fraction)).backward()
        swav.before_step(torch.tensor(schedule_fraction))
        assert (swav.method.prototypes.heads[0].weight.grad is not None) == has_gradient
    assert swav.method.queue.norm(dim=2).round().sum(dim=1).tolist() == [16, 16]


def test_partly_frozen_backbone_freezes_batch_norm_and_lowers_learning_rate(tiny_cnn):
    backbone = Backbone(str(tiny_cnn))
    unfrozen_rate = backbone.get_default_learning_rate()
    backbone.freeze(0.5)
    assert not any(layer.training for layer in backbone.train().modules())
    assert backbone.get_default_learning_rate() <= unfrozen_rate / 10
    assert 0 < len(backbone.get_learning_rates(1)) < len(list(backbone.parameters()))


def test_collapse_stops_training(tiny_cnn, tmp_path):
    module = create_module(tiny_cnn, "simclr", tmp_path, learning_rate=0)
    module.backbone.model.conv1.apply(
        lambda layer: [torch.nn.init.zeros_(parameter) for parameter in layer.parameters()]
    )
    state = fit_module(module, Schedule(20, 32), DeviceConfig(), tmp_path / "checkpoint.pt", "")
    assert "nearly identical" in state.failure
    assert state.schedule_fraction == 0.1


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [({"loss": 4}, "chance"), ({"dimensions": 1.1}, "collinear"), ({"prototype_use": 0.02}, "prototypes")],
)
def test_gradual_collapse_is_reported_only_after_grace_period(overrides, reason):
    assert detect_collapse(NORMAL_METRICS, 1000, 1) is detect_collapse(NORMAL_METRICS | overrides, 10, 1) is None
    assert reason in detect_collapse(NORMAL_METRICS | overrides, 1000, 1)
