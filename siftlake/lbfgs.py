"""Unconstrained L-BFGS in the precision of the parameters.

SciPy's L-BFGS-B works in float64 and handles bounds. With the million parameters of a 1,000-class model, its own update
takes longer than the objective does.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from siftlake.arrays import Floats

HISTORY_SIZE = 10
SUFFICIENT_DECREASE = 1e-4  # the constant of Armijo's condition
MAX_BACKTRACKS = 12

type Objective = Callable[[Floats], tuple[float, Floats]]  # parameters -> loss, gradient
type History = deque[tuple[Floats, Floats, float]]  # step, gradient change and their dot product


def minimize_lbfgs(objective: Objective, start: Floats, tolerance: float, max_iterations: int) -> Floats:
    """Minimise `objective` from the 1-D parameter vector `start`, and return the final parameters.

    It stops once two consecutive iterations each lower the loss by less than `tolerance` times the loss. The criterion
    is relative, so it does not depend on the number of samples, classes or dimensions.
    """
    parameters = start
    loss, gradient = objective(parameters)
    history: History = deque(maxlen=HISTORY_SIZE)
    stalled_count = 0
    for _ in range(max_iterations):
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(MAX_BACKTRACKS):
            new_loss, new_gradient = objective(parameters + step)
            if new_loss <= loss + SUFFICIENT_DECREASE * float(gradient @ step):
                break
            step *= 0.25
        else:
            break  # the remaining decrease is below the rounding error of the loss
        gradient_change = new_gradient - gradient
        if (curvature := float(step @ gradient_change)) > 1e-20:
            history.append((step, gradient_change, curvature))
        stalled_count = stalled_count + 1 if loss - new_loss <= tolerance * abs(new_loss) else 0
        parameters, loss, gradient = parameters + step, new_loss, new_gradient
        if stalled_count == 2:
            break
    return parameters


def _apply_inverse_hessian(gradient: Floats, history: History) -> Floats:
    """The two-loop recursion. Without a history, the Hessian is taken to be the identity."""
    direction = gradient.copy()
    coefficients = []
    for step, gradient_change, curvature in reversed(history):
        coefficients.append(float(step @ direction) / curvature)
        direction -= coefficients[-1] * gradient_change
    if history:
        _, gradient_change, curvature = history[-1]
        direction *= curvature / float(gradient_change @ gradient_change)
    for (step, gradient_change, curvature), coefficient in zip(history, reversed(coefficients), strict=True):
        direction += (coefficient - float(gradient_change @ direction) / curvature) * step
    return np.asarray(direction)
