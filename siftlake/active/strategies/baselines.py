"""The standard strategies from the literature. Those that need a model select at random until there is one."""

import numpy as np

from siftlake.active.context import CandidateSet, Pick, SelectionContext
from siftlake.active.kernel_coverage import compute_max_similarity
from siftlake.arrays import Floats
from siftlake.index.graph import build_neighbour_graph
from siftlake.index.vector_index import assign_clusters

TYPICLUST_MAX_CLUSTERS = 500
TYPICLUST_NEIGHBOUR_COUNT = 20


def select_random(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Select uniformly at random."""
    rows = eligible.select_in_order(rng.permutation(np.flatnonzero(eligible.mask)), count)
    return [Pick(row, "drawn at random") for row in rows]


def select_by_margin(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Select the rows with the highest uncertainty."""
    if not (predictions := context.predictions):
        return select_random(context, eligible, count, rng)
    rows = eligible.select_in_order(np.argsort(-predictions.uncertainty, kind="stable"), count)
    return [Pick(row, f"a close call; {predictions.describe_prediction(row)}") for row in rows]


def select_by_entropy(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Select the rows whose class probabilities have the highest entropy."""
    from scipy.special import entr

    predictions = context.predictions
    if not predictions or predictions.probabilities is None:
        return select_by_margin(context, eligible, count, rng)
    entropy = entr(predictions.probabilities).sum(axis=1)
    if predictions.thresholds is not None:
        entropy += entr(1 - predictions.probabilities).sum(axis=1)
    rows = eligible.select_in_order(np.argsort(-entropy, kind="stable"), count)
    return [Pick(row, f"no class stands out; {predictions.describe_prediction(row)}") for row in rows]


def select_k_center(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Repeatedly select the row farthest from any label: the core set of Sener and Savarese, arXiv 1708.00489."""
    shortlist, _ = eligible.sample_shortlist(count, rng)
    rows = rng.permutation(shortlist)
    vectors = context.vectors[rows]
    max_similarity = compute_max_similarity(vectors, context.vectors[context.covered])
    picks: list[Pick] = []
    while len(picks) < count and eligible.mask[rows].any():
        index = np.where(eligible.mask[rows], max_similarity, np.inf).argmin()
        picks.append(Pick(int(rows[index]), "the farthest from any label"))
        eligible.mark_selected(rows[index])
        np.maximum(max_similarity, vectors @ vectors[index], out=max_similarity)
    return picks


def select_typiclust(
    context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator
) -> list[Pick]:
    """Select the densest row of the largest clusters with the fewest labels: Hacohen et al., arXiv 2202.02794."""
    shortlist, _ = eligible.sample_shortlist(count, rng)
    covered_rows = np.flatnonzero(context.covered)
    all_clusters = assign_clusters(
        context.vectors[np.concatenate([shortlist, covered_rows])],
        min(len(covered_rows) + count, TYPICLUST_MAX_CLUSTERS),
        int(rng.integers(2**31)),
    )
    clusters, covered_clusters = np.split(all_clusters, [len(shortlist)])
    cluster_sizes = np.bincount(all_clusters)
    label_counts = np.bincount(covered_clusters, minlength=len(cluster_sizes))
    density_ranks = np.zeros(len(shortlist), np.int64)
    for cluster in np.unique(clusters):
        members = np.flatnonzero(clusters == cluster)
        neighbour_count = min(TYPICLUST_NEIGHBOUR_COUNT, len(members) // 2)
        density = build_neighbour_graph(context.vectors[shortlist[members]], neighbour_count).similarity.sum(axis=1)
        density_ranks[members[np.argsort(-density, kind="stable")]] = np.arange(len(members))
    order = np.lexsort((-cluster_sizes[clusters], density_ranks + label_counts[clusters]))
    rows = eligible.select_in_order(shortlist[order], count)
    return [Pick(row, "typical of a cluster with few labels") for row in rows]


def select_badge(context: SelectionContext, eligible: CandidateSet, count: int, rng: np.random.Generator) -> list[Pick]:
    """Run k-means++ on the loss gradients of the predicted labels: Ash et al., arXiv 1906.03671."""
    if not (predictions := context.predictions):
        return select_random(context, eligible, count, rng)
    rows, _ = eligible.sample_shortlist(count, rng)
    vectors = context.vectors[rows]
    if predictions.probabilities is None:
        residuals = predictions.uncertainty[rows, None]
    elif predictions.thresholds is not None:
        residuals = predictions.probabilities[rows] - predictions.probabilities[rows].round()
    else:
        residuals = _compute_residuals(predictions.probabilities[rows])
    squared_norms = (residuals**2).sum(axis=1)  # a gradient is the outer product of a residual and a unit vector
    min_distances = squared_norms.astype(np.float64)
    picks: list[Pick] = []
    while len(picks) < count and eligible.mask[rows].any():
        weights = (min_distances.clip(min=0) + 1e-12) * eligible.mask[rows]
        index = rng.choice(len(rows), p=weights / weights.sum()) if picks else weights.argmax()
        row = int(rows[index])
        picks.append(Pick(row, f"would move the model in a new way; {predictions.describe_prediction(row)}"))
        eligible.mark_selected(row)
        distances = (
            squared_norms + squared_norms[index] - 2 * (residuals @ residuals[index]) * (vectors @ vectors[index])
        )
        min_distances = np.minimum(min_distances, distances) if len(picks) > 1 else distances.astype(np.float64)
    return picks


def _compute_residuals(probabilities: Floats) -> Floats:
    """Subtract the one-hot encoding of the predicted class from each row of `probabilities`."""
    return np.asarray(probabilities - np.eye(probabilities.shape[1], dtype=np.float32)[probabilities.argmax(axis=1)])
