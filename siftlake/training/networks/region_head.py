"""A segmentation head for few labels: linear SVMs on Fisher vectors of the encoder's features in each region."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.special import softmax
from torch import Tensor, nn

from siftlake.arrays import Floats, Ints, Pixels, get_evenly_spaced_indices, normalise_vectors
from siftlake.parallel import map_in_threads
from siftlake.training.networks.heads import Head, get_deepest_spatial_map
from siftlake.training.networks.region_proposals import (
    build_membership_matrix,
    build_region_hierarchy,
    compute_superpixels,
)
from siftlake.training.runtime import Size

PCA_DIM = 96
GMM_COMPONENT_COUNT = 4
MERGE_THRESHOLDS = (0.1, 0.2, 0.3, 0.45, 0.6)  # one per level of the region hierarchy
DEFAULT_LEVEL_COUNT = 3  # used when there is no validation set
MAX_GMM_SAMPLES = 30_000
MIN_REGION_PURITY = 0.75  # the fraction of a training region's pixels that must have one class
SVM_C = 1.0
MARGIN_TO_LOGIT_SCALE = 4


class RegionProposals(NamedTuple):
    superpixels: Ints  # (height, width): the superpixel index of each pixel
    levels: list[Ints]  # per threshold: the region index of each superpixel
    fisher_vectors: list[Floats]  # per threshold: (regions, dim)


class RegionHead(Head):
    """Classifies each superpixel by the mean SVM margin of the regions that contain it.

    Indexing the head reads or writes one of its stored arrays:

    - `centre`, `axes`: the mean and the scaled principal axes of the encoder's features.
    - `shares`, `means`, `spreads`: the weights, means and standard deviations of the Gaussian mixture.
    - `svm`: (Fisher vector dim + 1, classes) weights, with the intercepts last.
    - `depth`: the number of hierarchy levels in use.
    """

    def __init__(self, channel_counts: list[int], class_count: int, decoder: str) -> None:
        super().__init__()
        shapes = {
            "centre": [channel_counts[-1]],
            "axes": [channel_counts[-1], PCA_DIM],
            "shares": [GMM_COMPONENT_COUNT],
            "depth": [],
            "means": [GMM_COMPONENT_COUNT, PCA_DIM],
            "spreads": [GMM_COMPONENT_COUNT, PCA_DIM],
            "svm": [2 * GMM_COMPONENT_COUNT * PCA_DIM + 1, class_count],
        }
        self.fitted = nn.ParameterDict(
            {name: nn.Parameter(torch.ones(shape), requires_grad=False) for name, shape in shapes.items()}
        )

    def __getitem__(self, name: str) -> Floats:
        return np.asarray(self.fitted[name].detach().cpu().numpy())

    def __setitem__(self, name: str, values: Any) -> None:
        self.fitted[name].data = torch.tensor(values, dtype=torch.float32, device=self.fitted[name].device)

    def forward(self, feature_maps: list[Tensor], images: Tensor) -> Tensor:
        pixels = (images.float() * 63.75 + 127.5).round().byte()  # inverts the normalisation of a head's input
        rgb_images = pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
        inputs = zip(rgb_images, get_local_features(feature_maps), strict=True)
        margins = [
            self.compute_margins(proposals, int(self["depth"]))[proposals.superpixels]
            for proposals in map_in_threads(lambda pair: self.propose_regions(*pair), inputs)
        ]
        return torch.from_numpy(MARGIN_TO_LOGIT_SCALE * np.stack(margins)).permute(0, 3, 1, 2)

    def compute_outputs(self, logits: Tensor, tile_size: Size) -> tuple[Tensor, ...]:
        return (logits.softmax(dim=1),)

    def propose_regions(self, rgb: Pixels, feature_map: Floats) -> RegionProposals:
        """Segment the image `rgb`, and describe each region from its (height, width, channels) `feature_map`."""
        superpixels = compute_superpixels(rgb)
        features = (feature_map.reshape(-1, feature_map.shape[2]) - self["centre"]) @ self["axes"]
        overlaps = _count_cell_overlaps(superpixels, feature_map.shape[:2])
        gradient_sums = overlaps.tocsr() @ self._compute_fisher_gradients(features)
        levels = build_region_hierarchy(superpixels, rgb, overlaps @ features, MERGE_THRESHOLDS)
        region_sums = (build_membership_matrix(level) @ gradient_sums for level in levels)
        fisher_vectors = [normalise_vectors(np.sign(sums) * np.sqrt(np.abs(sums))) for sums in region_sums]
        return RegionProposals(superpixels, levels, fisher_vectors)

    def compute_margins(self, proposals: RegionProposals, level_count: int) -> Floats:
        """Return the (superpixels, classes) SVM margins, averaged over the first `level_count` hierarchy levels."""
        coefficients, intercepts = self["svm"][:-1], self["svm"][-1]
        levels = zip(proposals.levels[:level_count], proposals.fisher_vectors, strict=False)
        return np.asarray(np.mean([(vectors @ coefficients)[level] for level, vectors in levels], axis=0) + intercepts)

    def fit_feature_model(self, feature_maps: Sequence[Floats], seed: int) -> None:
        """Fit the PCA and the Gaussian mixture on (height, width, channels) `feature_maps`."""
        from sklearn.mixture import GaussianMixture

        features = np.concatenate([feature_map.reshape(-1, feature_map.shape[2]) for feature_map in feature_maps])
        features = features[get_evenly_spaced_indices(len(features), MAX_GMM_SAMPLES)]
        if len(features) < GMM_COMPONENT_COUNT:  # the mixture needs one sample per component
            features = np.tile(features, (GMM_COMPONENT_COUNT, 1))
        mean = features.mean(axis=0)
        variances, axes = np.linalg.eigh((features - mean).T @ (features - mean) / len(features))
        axes = np.pad(axes[:, ::-1], ((0, 0), (0, PCA_DIM)))[:, :PCA_DIM] / np.sqrt(variances[-PCA_DIM:].mean() + 1e-12)
        mixture = GaussianMixture(
            GMM_COMPONENT_COUNT, covariance_type="diag", reg_covar=1e-2, max_iter=20, random_state=seed
        )
        with warnings.catch_warnings(action="ignore"):
            mixture.fit((features - mean) @ axes)
        self["centre"] = mean
        self["axes"] = axes.copy()
        self["shares"] = mixture.weights_ + 1e-6
        self["means"] = mixture.means_
        self["spreads"] = np.sqrt(mixture.covariances_)
        self["depth"] = DEFAULT_LEVEL_COUNT

    def fit_classifiers(self, fisher_vectors: Floats, labels: Ints, weights: Floats, seed: int) -> None:
        """Fit one one-vs-rest SVM per class. A class that is absent from `labels` is never predicted."""
        from sklearn.svm import LinearSVC

        def fit_class(class_index: int) -> Floats:
            is_positive = labels == class_index
            if is_positive.all() or not is_positive.any():
                return np.append(np.zeros(fisher_vectors.shape[1]), 5 if is_positive.any() else -5)
            svm = LinearSVC(C=SVM_C, dual=True, tol=0.1, random_state=seed)
            svm.fit(fisher_vectors, is_positive, sample_weight=weights)
            return np.append(svm.coef_, svm.intercept_)

        # The fits are sequential because liblinear has one global random generator.
        with warnings.catch_warnings(action="ignore"):
            self["svm"] = np.column_stack([fit_class(index) for index in range(self["svm"].shape[1])])

    def _compute_fisher_gradients(self, features: Floats) -> Floats:
        """Return each feature's log-likelihood gradients for the mixture's means and standard deviations."""
        standardised = (features[:, None] - self["means"]) / self["spreads"]
        log_densities = np.log(self["shares"]) - (standardised**2 / 2 + np.log(self["spreads"])).sum(axis=2)
        gradients = np.concatenate([standardised, (standardised**2 - 1) / np.float32(2**0.5)], axis=2)
        gradients *= (softmax(log_densities, axis=1) / np.sqrt(self["shares"]))[..., None]
        return np.asarray(gradients.reshape(len(features), -1))


def get_local_features(feature_maps: list[Tensor]) -> Floats:
    """Return the deepest spatial feature map with the last map's channel count, as (n, height, width, channels)."""
    candidates = [feature_map for feature_map in feature_maps if feature_map.shape[1] == feature_maps[-1].shape[1]]
    return np.asarray(get_deepest_spatial_map(candidates).float().permute(0, 2, 3, 1).cpu().numpy())


def sample_training_regions(
    proposals: RegionProposals, class_pixel_counts: Ints, max_count: int, seed: int
) -> tuple[Floats, Ints, Floats]:
    """Return the Fisher vectors, classes and weights of up to `max_count` regions that are dominated by one class.

    `class_pixel_counts` is (superpixels, classes). Larger regions are more likely to be sampled.
    """
    counts = np.concatenate([build_membership_matrix(level) @ class_pixel_counts for level in proposals.levels])
    areas = counts.sum(axis=1)
    weights = np.sqrt(areas) * (counts.max(axis=1) > MIN_REGION_PURITY * areas)
    order = np.argsort(np.random.default_rng(seed).standard_exponential(len(weights)) / (weights + 1e-9))
    selected = order[: min(max_count, np.count_nonzero(weights))]
    return np.concatenate(proposals.fisher_vectors)[selected], counts[selected].argmax(axis=1), weights[selected]


def _count_cell_overlaps(superpixels: Ints, map_size: tuple[int, ...]) -> coo_array:
    """Return (superpixels, cells): the number of pixels of each superpixel in each cell of a feature map."""
    rows, columns = (np.arange(side) * count // side for side, count in zip(superpixels.shape, map_size, strict=True))
    pixel_cells = (rows[:, None] * map_size[1] + columns).ravel()
    shape = superpixels.max() + 1, map_size[0] * map_size[1]
    return coo_array((np.ones(superpixels.size, np.float32), (superpixels.ravel(), pixel_cells)), shape)
