import numpy as np
import pytest
import torch
from torch import nn

from siftlake.engine.devices import use_seed
from siftlake.engine.winograd import WinogradConvolution, find_winograd_layers, use_winograd


def assert_same_outputs_and_gradients(actual, expected, inputs):
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(outputs, inputs, output_gradient) for outputs in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() < 2e-5 * expected_gradient.norm()


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("seed", range(12))
def test_convolution_matches_direct_sum_for_random_shapes(side, seed):
    count, height, width, input_channels, output_channels = np.random.default_rng(seed).integers(1, [40, 18, 18, 5, 5])
    with use_seed(seed):
        images = torch.randn(count, input_channels, height, width, requires_grad=seed % 3 != 0)
        weight = torch.randn(output_channels, input_channels, 3, 3, requires_grad=seed % 3 != 1)
        inputs = [tensor for tensor in (images, weight) if tensor.requires_grad]
        expected = nn.functional.conv2d(images, weight, padding=1)
        assert_same_outputs_and_gradients(WinogradConvolution.apply(images, weight, side), expected, inputs)


@pytest.mark.parametrize(("count", "side"), [(8, 16), (64, 2), (4, 1), (1, 3)])
def test_context_changes_only_eligible_layers_and_preserves_results(count, side):
    with use_seed(0):
        network = nn.Sequential(
            nn.Conv2d(3, 64, 3, padding=1),
            nn.Conv2d(64, 96, 3, padding=1),
            nn.Conv2d(96, 96, 3, padding=1, groups=2),
            nn.Conv2d(96, 64, 3, padding=1, stride=2),
        )
        images, layers = torch.randn(count, 3, side, side), find_winograd_layers(network)
        assert layers == [network[1]]
        with use_winograd(layers):
            actual = network(images)
        assert "forward" not in vars(network[1])
        assert_same_outputs_and_gradients(actual, network(images), list(network.parameters()))
