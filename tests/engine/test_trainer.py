import itertools
import math
import resource
from types import SimpleNamespace

import pytest
import torch

from siftlake import SiftlakeError
from siftlake.engine import training_loop
from siftlake.engine.devices import DeviceConfig
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from tests.support.linear_module import LinearRegressionModule

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "checkpoint.pt"


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_training_converges_and_visits_each_sample_once_per_epoch(checkpoint_path, device):
    rng_state = torch.get_rng_state()
    module = LinearRegressionModule()
    state = fit_module(module, Schedule(20, 16), DeviceConfig(device), checkpoint_path, "")
    assert module.weights.tolist() == pytest.approx([3, 1], abs=0.15)
    assert set(module.visit_counts.tolist()) == {20}
    assert (state.steps, len(state.curve)) == (80, 10)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_resumed_run_matches_uninterrupted_run(tmp_path, checkpoint_path, monkeypatch):
    def interrupt_training(label, percentage, total):
        if percentage > 40:
            raise KeyboardInterrupt

    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
    uninterrupted, resumed = LinearRegressionModule(), LinearRegressionModule()
    fit_module(uninterrupted, Schedule(5, 16), DeviceConfig(), tmp_path / "uninterrupted.pt", "")
    with pytest.raises(KeyboardInterrupt):
        fit_module(LinearRegressionModule(), Schedule(5, 16), DeviceConfig(), checkpoint_path, "", interrupt_training)
    assert fit_module(resumed, Schedule(5, 16), DeviceConfig(), checkpoint_path, "").resumed
    assert torch.equal(resumed.weights, uninterrupted.weights)


def test_truncated_checkpoint_is_ignored(checkpoint_path):
    fit_module(LinearRegressionModule(), Schedule(1, 16), DeviceConfig(), checkpoint_path, "")
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:500])
    assert not fit_module(LinearRegressionModule(), Schedule(1, 16), DeviceConfig(), checkpoint_path, "").resumed


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param({"weights": {}, "optimizer": {}, "kept": {}, "course": {"share": 0.5}}, id="release 0.4.0"),
        pytest.param({"weights": {}, "optimizer_state": {}, "best_weights": {}, "state": {"x": 1}}, id="unknown field"),
    ],
)
def test_checkpoint_in_another_format_is_ignored(checkpoint_path, contents):
    torch.save(contents, checkpoint_path)
    state = fit_module(LinearRegressionModule(), Schedule(1, 16), DeviceConfig(), checkpoint_path, "")
    assert (state.resumed, state.steps) == (False, 4)


@pytest.mark.parametrize("max_file_bytes", [10, 1000, 100_000])
def test_checkpoint_write_failure_raises_os_error(tmp_path, checkpoint_path, max_file_bytes):
    module = LinearRegressionModule()
    module.register_buffer("padding", torch.zeros(100_000))
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            fit_module(module, Schedule(1, 16), DeviceConfig(), checkpoint_path, "")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert not list(tmp_path.iterdir())


def test_time_limit_ends_schedule(checkpoint_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(training_loop, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 10))
    module = LinearRegressionModule()
    state = fit_module(module, Schedule(10**6, 16, seconds=20), DeviceConfig(), checkpoint_path, "")
    assert state.schedule_fraction == 1
    assert 19 < state.seconds < 21
    assert module.weights.tolist() == pytest.approx([3, 1], abs=0.15)


def test_early_stopping_restores_best_weights(checkpoint_path):
    module = LinearRegressionModule([0.1, 0.5, 0.4, 0.3, 0.9], learning_rate=0.02)
    state = fit_module(module, Schedule(20, 16, patience=2), DeviceConfig(), checkpoint_path, "")
    assert (len(state.curve), state.best_score) == (4, 0.5)
    assert module.weights[0].item() == state.curve[1]["slope"] < state.curve[3]["slope"]


def test_divergence_is_reported_as_failure(checkpoint_path):
    module = LinearRegressionModule()
    module.weights.data.fill_(math.inf)
    assert "finite" in fit_module(module, Schedule(20, 16), DeviceConfig(), checkpoint_path, "").failure


def test_out_of_memory_error_names_batch_option(checkpoint_path):
    class OversizedModule(LinearRegressionModule):
        def forward(self, batch, schedule_fraction):
            return torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(SiftlakeError, match="smaller --batch"):
        fit_module(OversizedModule(), Schedule(1, 16), DeviceConfig(), checkpoint_path, "")


@pytest.mark.long
def test_two_processes_split_each_epoch(checkpoint_path):
    percentages = []

    def record_progress(label, percentage, total):
        percentages.append(percentage)

    module = LinearRegressionModule()
    state = fit_module(module, Schedule(40, 16), DeviceConfig("cpu", 2), checkpoint_path, "", record_progress)
    assert module.weights.tolist() == pytest.approx([3, 1], abs=0.15)
    assert (state.steps, module.visit_counts.sum().item(), percentages[-1]) == (80, 40 * 32, 100)
