import math

import pytest
import torch

from siftlake.engine import training_loop
from siftlake.engine.checkpoint import load_checkpoint
from siftlake.engine.devices import DeviceConfig, get_constant
from siftlake.engine.trainable_module import Schedule
from siftlake.engine.trainer import fit_module
from tests.support.linear_module import StaticRegressionModule
from tests.support.meta_device import assert_static_step

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CUDA = pytest.param("cuda", marks=requires_cuda)


class ExtendedModule(StaticRegressionModule):
    """Applies `operation` to the batch's indices in each step."""

    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def forward(self, batch, schedule_fraction):
        self.operation(batch[0])
        return super().forward(batch, schedule_fraction)


def test_static_step_with_cached_constant_runs_on_meta_device():
    assert_static_step(ExtendedModule(lambda indices: indices + get_constant((1, 2), indices.device)))


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(lambda indices: indices.sum().item(), id="item"),
        pytest.param(lambda indices: indices[indices > 0], id="Boolean index"),
        pytest.param(lambda indices: indices.clone().index_put_((indices > 0,), indices[0]), id="Boolean assignment"),
        pytest.param(lambda indices: indices.clone().__setitem__(indices, 1), id="scalar assignment"),
        pytest.param(lambda indices: indices[[1, 0]], id="list index"),
        pytest.param(lambda indices: torch.tensor([1, 2], device=indices.device), id="constant"),
        pytest.param(lambda indices: torch.ones(2).to(indices.device), id="host tensor"),
        pytest.param(lambda indices: indices * torch.rand(()).item(), id="host random number"),
    ],
)
def test_meta_check_detects_operation_that_a_graph_cannot_replay(operation):
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        assert_static_step(ExtendedModule(operation))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_resumed_run_with_averaging_matches_uninterrupted_run(tmp_path, monkeypatch, device):
    def interrupt_training(label, percentage, total):
        if percentage > 90:
            raise KeyboardInterrupt

    arguments = Schedule(15, 16, averaging_fraction=0.3), DeviceConfig(device)
    uninterrupted, resumed, path = StaticRegressionModule(), StaticRegressionModule(), tmp_path / "resumed.pt"
    fit_module(uninterrupted, *arguments, tmp_path / "uninterrupted.pt", "")
    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        fit_module(StaticRegressionModule(), *arguments, path, "", interrupt_training)
    assert "points" not in load_checkpoint(path).weights
    state = fit_module(resumed, *arguments, path, "")
    assert state.resumed
    assert 0 < state.step_seconds < state.seconds - state.validation_seconds
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


def test_validation_and_result_use_average_of_weights_and_statistics(tmp_path):
    def record_weights(label, percentage, total):
        history.append(torch.cat([plain.linear.bias.detach(), plain.norm.running_mean]))

    plain, averaged, history = StaticRegressionModule(), StaticRegressionModule(), []
    fit_module(plain, Schedule(5, 16), DeviceConfig(), tmp_path / "plain.pt", "", record_weights)
    state = fit_module(averaged, Schedule(5, 16, averaging_fraction=0.5), DeviceConfig(), tmp_path / "average.pt", "")
    expected = history[0]
    for step_index, values in enumerate(history):
        expected = expected.lerp(values, 1 / (1 + 0.5 * step_index))
    assert not torch.allclose(expected, history[-1], atol=1e-3)
    torch.testing.assert_close(torch.cat([averaged.linear.bias, averaged.norm.running_mean]), expected)
    assert state.curve[-1]["bias"] == averaged.linear.bias.item()


def test_schedule_needs_one_finite_limit(tmp_path):
    module = StaticRegressionModule()
    assert fit_module(module, Schedule(math.inf, 16, 0.05), DeviceConfig(), tmp_path / "checkpoint.pt", "").is_finished
    assert module.points.is_contiguous()
    with pytest.raises(ValueError, match="finite"):
        Schedule(math.inf, 16)


@requires_cuda
def test_cuda_graph_matches_eager_steps_across_phases(tmp_path):
    graphed, eager = StaticRegressionModule(), StaticRegressionModule()
    eager.has_static_step = False
    arguments = Schedule(20, 16, averaging_fraction=0.1), DeviceConfig("cuda")
    assert fit_module(graphed, *arguments, tmp_path / "graphed.pt", "").captured_steps == 80 - 2 * 3
    assert fit_module(eager, *arguments, tmp_path / "eager.pt", "").captured_steps == 0
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())


@requires_cuda
def test_cuda_step_that_synchronises_stays_eager(tmp_path):
    module = ExtendedModule(lambda indices: indices.sum().item())
    state = fit_module(module, Schedule(20, 16), DeviceConfig("cuda"), tmp_path / "checkpoint.pt", "")
    assert (state.steps, state.captured_steps) == (80, 0)
