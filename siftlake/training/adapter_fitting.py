"""Fitting an adapter's head in closed form: whitening each input, weighting the inputs, and embedding their graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from siftlake.arrays import Floats, Ints, compute_balanced_weights, compute_mean_cosine
from siftlake.index.graph_embedding import compute_graph_coordinates
from siftlake.ssl.adapter import AdapterHead
from siftlake.ssl.descriptors import BASE_INPUT_NAMES, compute_whitening
from siftlake.training.planning.pretraining_plan import MIN_SELECTION_LABELS

type InputWeights = dict[str, float]  # the name of an input -> its length in the features

DESCRIPTOR_DIM = 128  # principal components of each descriptor
FEATURE_DIM = 384
VIEW_SHRINKAGE = 1.0  # for whitening by the differences between augmented views
SELF_SHRINKAGE = 3.0  # for whitening by the differences between images
# Grey images whose base vectors have a lower mean cosine are familiar to the base encoder, as photos are.
MIN_SENSOR_COSINE = 0.5
DEFAULT_WEIGHTS: dict[str, InputWeights] = {
    "photo": {"base": 1.0, "patches": 0.6},
    "overhead": {"base": 1.0, "patches": 0.7, "texture": 0.6},
    "sensor": {"base": 0.4, "patches": 0.5, "novelty": 0.6, "texture": 1.0, "anomaly": 0.7},
    "chip": {"patches": 0.5, "texture": 0.8, "layout": 1.0},
}
CANDIDATE_WEIGHTS = (0, 0.5, 1, 2)  # of one input
MAX_WEIGHT_CHANGES = 4


@dataclass(frozen=True)
class SelectionLabels:
    """The class labels of some of the training images. They only choose among a few candidates."""

    rows: Ints
    labels: Ints
    groups: Ints


def select_default_weights(preset: str, has_foreground: bool, base_vectors: Floats) -> InputWeights:
    """Return the weights to use without labels, for images of the augmentation `preset`."""
    if preset != "sensor":
        return DEFAULT_WEIGHTS[preset]
    if compute_mean_cosine(base_vectors) < MIN_SENSOR_COSINE:
        return DEFAULT_WEIGHTS["overhead"]
    return DEFAULT_WEIGHTS["chip" if has_foreground else "sensor"]


def fit_adapter_head(
    inputs: Mapping[str, Tensor], view_differences: Tensor, default_weights: InputWeights, labels: SelectionLabels
) -> tuple[AdapterHead, InputWeights]:
    """Fit a head to the training images' (n, dim) `inputs`, which are BASE_INPUT_NAMES and any of DESCRIPTOR_NAMES.

    `view_differences` has the changes of `texture` under augmentation. The head takes the concatenation of the inputs
    that the returned weights name.
    """
    centres = {name: values.mean(dim=0) for name, values in inputs.items()}
    centred = {name: values - centres[name] for name, values in inputs.items()}
    projections = {name: _fit_projection(name, values, view_differences) for name, values in centred.items()}
    projected = {name: values @ projections[name] for name, values in centred.items()}

    def combine_inputs(weights: InputWeights, rows: Ints | slice) -> Tensor:
        return torch.cat([weight * projected[name][rows] for name, weight in weights.items()], dim=1)

    weights = _select_weights(
        list(inputs), default_weights, lambda weights: combine_inputs(weights, labels.rows), labels
    )
    features = combine_inputs(weights, slice(None))
    components = _compute_principal_components(features, FEATURE_DIM)
    anchors = normalize(features @ components)
    blocks = [weight * projections[name] for name, weight in weights.items()]
    head = AdapterHead(
        centre=torch.cat([centres[name] for name in weights]),
        projection=torch.block_diag(*blocks) @ components,  # type: ignore[no-untyped-call]
        anchors=anchors,
        coordinates=torch.from_numpy(compute_graph_coordinates(anchors.numpy())),
    )
    return head, weights


def _select_weights(
    names: list[str], weights: InputWeights, embed_labelled: Callable[[InputWeights], Tensor], labels: SelectionLabels
) -> InputWeights:
    """Starting from `weights`, repeatedly take the preset or the change of one weight that the labels favour most."""
    presets = [preset for preset in DEFAULT_WEIGHTS.values() if preset.keys() <= set(names)]
    for _ in range(MAX_WEIGHT_CHANGES):
        changes = (weights | {name: weight} for name in names for weight in CANDIDATE_WEIGHTS)
        changes = ({name: weight for name, weight in change.items() if weight} for change in changes)
        candidates = [weights, *presets, *(change for change in changes if change.keys() - {"novelty"})]
        best_index = select_candidate(map(embed_labelled, candidates), labels)
        if not best_index:
            break
        weights = candidates[best_index]
    return weights


def select_candidate(candidate_vectors: Iterable[Tensor], labels: SelectionLabels) -> int:
    """Return the index of the best embedding of the labelled images, or 0 unless one is better by a standard error."""
    if len(labels.rows) < MIN_SELECTION_LABELS:
        return 0
    precisions = np.array([compute_average_precisions(vectors, labels) for vectors in candidate_vectors])
    differences = (precisions - precisions[0]) * compute_balanced_weights(labels.labels)
    gains = differences.mean(axis=1)
    group_sums = np.array([np.bincount(labels.groups, row) for row in differences - gains[:, None]])
    return int(np.argmax(gains - np.linalg.norm(group_sums, axis=1) / len(labels.rows)))


def compute_average_precisions(vectors: Tensor, labels: SelectionLabels) -> Floats:
    """Return for each row the average precision with which it retrieves its class from the other groups.

    Classes are weighted equally. A row whose class is in no other group scores 0.
    """
    unit_vectors = normalize(vectors)
    order = np.argsort(-(unit_vectors @ unit_vectors.T).numpy(), axis=1)
    weights = compute_balanced_weights(labels.labels)[order] * (labels.groups[order] != labels.groups[:, None])
    hits = weights * (labels.labels[order] == labels.labels[:, None])
    precisions = hits.cumsum(axis=1) / np.maximum(weights.cumsum(axis=1), 1e-9)
    return np.asarray((precisions * hits).sum(axis=1) / np.maximum(hits.sum(axis=1), 1e-9))


def _fit_projection(name: str, centred: Tensor, view_differences: Tensor) -> Tensor:
    """Return the matrix that whitens the input `name`, and scales it to a mean squared length of 1."""
    if name in BASE_INPUT_NAMES:
        projection = torch.eye(centred.shape[1])
    else:
        projection = _compute_principal_components(centred, DESCRIPTOR_DIM)
        # Crops move the foreground and remove defects, so only `texture` should be invariant to them.
        deviations, shrinkage = (view_differences, VIEW_SHRINKAGE) if name == "texture" else (centred, SELF_SHRINKAGE)
        projection = projection @ compute_whitening(deviations @ projection, shrinkage)
    return projection / ((centred @ projection).square().sum(dim=1).mean().sqrt() + 1e-6)


def _compute_principal_components(centred: Tensor, max_count: int) -> Tensor:
    """Return the (dim, at most `max_count`) directions in which the rows of `centred` vary most."""
    components: Tensor = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -max_count:]
    return components
