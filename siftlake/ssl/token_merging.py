"""Merges a ViT's most redundant patch tokens in an OpenVINO graph, so that later blocks process fewer.

As in ToMe (arXiv 2210.09461), a merged token is the mean of its members and attention weights it by their count. The
tokens to keep are density peaks: each is scored by its importance times its distance to any more important token. A
token that resembles no other, such as a small defect, is therefore kept.
"""

from collections.abc import Callable

import numpy as np

from siftlake.ssl.graph_nodes import Node, create_floats, create_ints, reshape_node, slice_tokens
from siftlake.ssl.openvino_runtime import ops

MAX_COSINE_DISTANCE = 2


def merge_tokens(
    x: Node, features: Node, attention: Node, prefix_count: int, output_token_count: int
) -> tuple[Node, Node, Callable[[Node], Node]]:
    """Return (1, prefix_count + output_token_count, dim) tokens, the logarithms of their member counts, and an inverse.

    The inverse takes the merged tokens after later blocks, and adds each one's change to the original of each member.

    `x` is (1, tokens, dim), and its first `prefix_count` tokens are never merged. Tokens are compared by `features`, of
    the same shape. `attention` is the (1, tokens) share of the class token's attention that each receives.
    """
    token_count = x.get_output_shape(0)[1]
    patches, features, attention = (slice_tokens(node, prefix_count, token_count) for node in (x, features, attention))
    features = ops.squeeze(ops.mvn(features, create_ints(2), True, 1e-12, "inside_sqrt"), create_ints(0))
    distances = create_floats(1) - ops.matmul(features, features, False, True) / create_floats(
        features.get_output_shape(0)[1]
    )
    importance = ops.sqrt(attention)
    is_more_important = ops.greater(importance, reshape_node(importance, -1, 1))
    distances_to_important = ops.select(is_more_important, distances, create_floats(MAX_COSINE_DISTANCE))
    scores = ops.reduce_min(distances_to_important, create_ints(1)) * reshape_node(importance, -1)
    centre_indices = ops.topk(scores, np.int64(output_token_count), 0, "max", "index").output(1)
    centre_distances = ops.gather(distances, centre_indices, np.int64(0))
    membership = ops.convert(ops.equal(centre_distances, ops.reduce_min(centre_distances, create_ints(0), True)), "f32")
    membership = membership / ops.reduce_sum(membership, create_ints(0), True)  # a tie is shared equally
    member_counts = ops.reduce_sum(membership, create_ints(1), True) + create_floats(1e-9)
    merged = ops.matmul(membership, patches, False, False) / member_counts
    log_counts = ops.concat([create_floats(np.zeros(prefix_count)), ops.log(reshape_node(member_counts, -1))], 0)

    def unmerge_tokens(updated: Node) -> Node:
        changes = slice_tokens(updated, prefix_count, prefix_count + output_token_count) - merged
        updated_patches = patches + ops.matmul(membership, changes, True, False)
        return ops.concat([slice_tokens(updated, 0, prefix_count), updated_patches], 1)

    tokens = ops.concat([slice_tokens(x, 0, prefix_count), merged], 1)
    return tokens, reshape_node(log_counts, 1, 1, 1, -1), unmerge_tokens
