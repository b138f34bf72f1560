"""Graph layout for a network without bus coordinates."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, shortest_path
from scipy.spatial.distance import cdist

from hellingerpm.numerics.compilation import Array

_PIVOT_COUNT = 40
_MAX_MAJORIZATION_NODES = 500
_MAJORIZATION_ITERATIONS = 150


def compute_graph_layout(graph: sparse.csr_array) -> Array:
    """Return 2D coordinates whose Euclidean distances approximate the shortest-path distances."""
    rng, node_count = np.random.default_rng(0), graph.shape[0]
    # Connect the islands, so that all distances are finite.
    island_roots = np.unique(connected_components(graph, directed=False)[1], return_index=True)[1]
    ends = np.array([island_roots[:-1], island_roots[1:]], dtype=np.int32)
    graph = graph + sparse.csr_array((np.ones(ends.shape[1]), ends), graph.shape)
    # Pivot multidimensional scaling.
    pivots = rng.permutation(node_count)[:_PIVOT_COUNT]
    squares = shortest_path(graph, directed=False, unweighted=True, indices=pivots).T ** 2
    squares = squares - squares.mean(axis=0) - squares.mean(axis=1, keepdims=True) + squares.mean()
    vectors, values, _ = np.linalg.svd(squares, full_matrices=False)
    points = np.zeros((node_count, 2))
    points[:, : len(values)] = vectors[:, :2] * np.sqrt(values[:2])
    # Jitter separates leaves with the same parent.
    points += rng.normal(0, 0.08 * np.ptp(points) / np.sqrt(node_count), points.shape)
    return _minimize_stress(points, graph) if 1 < node_count <= _MAX_MAJORIZATION_NODES else points


def _minimize_stress(points: Array, graph: sparse.csr_array) -> Array:
    """Minimize the stress, with weights ``1 / distance**2``, by majorization (SMACOF)."""
    inverse_distances = 1 / (
        shortest_path(graph, directed=False, unweighted=True) + np.eye(len(points))
    )
    laplacian_inverse = np.linalg.pinv(
        np.diag((inverse_distances**2).sum(axis=1)) - inverse_distances**2, hermitian=True
    )
    for _ in range(_MAJORIZATION_ITERATIONS):
        ratios = inverse_distances / (cdist(points, points) + np.eye(len(points)))
        points = laplacian_inverse @ (ratios.sum(axis=1, keepdims=True) * points - ratios @ points)
    return points
