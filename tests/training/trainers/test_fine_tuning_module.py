"""Every task's training step can be captured as a CUDA graph."""

import math

import pytest
import torch

from siftlake.engine.devices import DeviceConfig
from siftlake.engine.memmap_array import load_or_write_rows
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from siftlake.training.data.view_loader import ViewLoader
from siftlake.training.networks.base import EncoderHeadNetwork
from siftlake.training.trainers.feature_cache import FeatureCache, compute_view_maps, list_cached_views
from siftlake.training.trainers.fine_tuning_module import FineTuningModule
from tests.support.meta_device import assert_static_step
from tests.support.training_datasets import create_scene_dataset

TASKS = ["classify", "detect", "segment", "instance"]


def create_module(task, encoder, directory, is_frozen=False):
    dataset = create_scene_dataset(task, directory, 24)
    torch.manual_seed(0)
    network = EncoderHeadNetwork(str(encoder), "light")
    network.configure(dataset.config)
    loader, cache = ViewLoader(dataset, dataset.config.tile), None
    if is_frozen:
        views = list_cached_views(loader, 48)
        maps = load_or_write_rows(directory / "maps.raw", compute_view_maps(network, loader, views))
        cache = FeatureCache(views, maps, None)
    return FineTuningModule(network, loader, dataset, "weighted", cache)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("encoder", "is_frozen"), [("tiny_cnn", False), ("tiny_vit", False), ("tiny_vit", True)])
def test_step_has_fixed_shapes_and_no_host_synchronisation(request, task, encoder, is_frozen, tmp_path):
    assert_static_step(create_module(task, request.getfixturevalue(encoder), tmp_path, is_frozen))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("encoder", "is_frozen"), [("tiny_cnn", False), ("tiny_vit", False), ("tiny_vit", True)])
def test_cuda_graph_learns_the_scenes(request, task, encoder, is_frozen, tmp_path):
    module = create_module(task, request.getfixturevalue(encoder), tmp_path, is_frozen)
    schedule = Schedule(300 * 8 / module.row_count, 8, math.inf, validation_count=2, averaging_fraction=0.1)
    state = fit_module(module, schedule, DeviceConfig("cuda"), tmp_path / "checkpoint.pt", "")
    assert state.captured_steps > 0.9 * state.steps
    assert state.best_score > 0.6
