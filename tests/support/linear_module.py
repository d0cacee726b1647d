"""Minimal trainable modules. They are in an importable module so that subprocesses can unpickle them."""

import torch

from siftlake.engine.devices import use_seed
from siftlake.engine.trainable_module import TrainableModule, ValidationResult


class LinearRegressionModule(TrainableModule):
    """Fits y = 3 x + 1 to noisy points. Successive validations return the items of `validation_scores`."""

    row_count = 64

    def __init__(self, validation_scores=None, learning_rate=0.3):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(2))
        self.validation_scores = validation_scores
        self.learning_rate = learning_rate
        self.register_buffer("visit_counts", torch.zeros(self.row_count))

    def load_batch(self, indices, rng):
        return indices, rng.normal(0, 0.01, len(indices))

    def get_learning_rates(self):
        return [(self.weights, self.learning_rate)]

    def forward(self, batch, schedule_fraction):
        self.visit_counts[batch[0]] += 1
        x, noise = (torch.tensor(values, dtype=torch.float32, device=self.weights.device) for values in batch)
        x = x / 32 - 1 + torch.randn_like(x) / 100
        return ((self.weights[0] * x + self.weights[1] - 3 * x - 1 - noise) ** 2).mean()

    def run_validation(self, state, mean_loss):
        score = self.validation_scores[len(state.curve)] if self.validation_scores else None
        return ValidationResult({"slope": self.weights[0].item()}, score)


class StaticRegressionModule(TrainableModule):
    """A regression with a static step: its data is a buffer, and its noise is generated on the device."""

    row_count = 64
    has_static_step = True

    def __init__(self):
        super().__init__()
        with use_seed(0):
            self.norm, self.linear = torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
            self.register_buffer("points", torch.randn(self.row_count, 2, 1, 2), persistent=False)

    def load_batch(self, indices, rng):
        return (torch.from_numpy(indices),)

    def get_learning_rates(self):
        return [(parameter, 0.1) for parameter in self.parameters()]

    def enter_phase(self, schedule_fraction):
        self.intercept = 1 if schedule_fraction < 0.5 else 2
        return self.intercept

    def forward(self, batch, schedule_fraction):
        inputs = self.points[batch[0]].flatten(1)
        outputs = self.linear(self.norm(inputs + torch.randn_like(inputs) * schedule_fraction / 10))
        return (outputs - inputs[:, :1] - self.intercept).square().mean()

    def run_validation(self, state, mean_loss):
        return ValidationResult({"bias": self.linear.bias.item()})
