"""The coordinates that an optimization updates, and the sparsity of derivatives by them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pytensor.tensor import TensorVariable

from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import Matrix
from hellingerpm.pymc_models.fitting.problem import MAX_CHUNK_ENTRIES, ModelProblem
from hellingerpm.pymc_models.graph.coloring import (
    MAX_UNCOLORED_SIZE,
    ColumnColoring,
    color_by_nan_propagation,
    color_columns,
)


@dataclass(frozen=True, eq=False)
class CoordinateBlock:
    """A subset of the `total_size` coordinates.

    Attributes
    ----------
    indices
        The block's coordinates.
    is_transformed
        Whether each has a nonlinear transform, such as a logarithm.
    score_coloring, prior_coloring
        Colorings of the rows' Jacobian and of the log prior's Hessian.
    is_dense
        A mask of the coordinates whose rows of that Hessian are taken from their columns.
    """

    total_size: int
    indices: Array
    is_transformed: Array
    score_coloring: ColumnColoring
    prior_coloring: ColumnColoring
    is_dense: Array

    @cached_property
    def directions(self) -> Array:
        """The directions of `score_coloring`, over all coordinates."""
        return self.embed_vectors(self.score_coloring.directions)

    def embed_vectors(self, vectors: Array) -> Array:
        """Return vectors over all coordinates that are zero outside the block."""
        return _embed_vectors(vectors, self.indices, self.total_size)

    def differentiate_prior(
        self, problem: ModelProblem, theta: Array
    ) -> tuple[Array, list[Matrix]]:
        """Return the log prior's gradient, and minus its Hessian by central differences."""
        coloring, indices = self.prior_coloring, self.indices
        steps = np.maximum(1e-4 * problem.prior_scales[indices], 1e-9 * np.abs(theta[:, indices]))
        gradient, differences = _difference_prior_gradient(
            problem, theta, indices, coloring.directions, steps
        )
        if coloring.columns is None:
            precisions = differences / steps[:, :, None]
            return gradient, list((precisions + precisions.transpose(0, 2, 1)) / 2)
        columns = np.maximum(coloring.columns, 0)
        multipliers = np.where(self.is_dense[coloring.columns] & ~self.is_dense, 1.0, 0.5)
        halves = [
            coloring.decompress((difference / step[columns] * multipliers)[None])
            for difference, step in zip(differences, steps)
        ]
        return gradient, [half + half.T for half in halves]


def build_coordinate_block(
    problem: ModelProblem,
    variables: Sequence[TensorVariable],
    probes: Array,
    are_group_effects: bool = False,
) -> CoordinateBlock:
    """Return the block of `variables`, with the sparsity patterns found at the points `probes`.

    Even small variables are colored if they `are_group_effects`.
    """
    parameters = problem.parameters
    indices = np.flatnonzero(parameters.get_coordinate_mask(variables))
    sizes = [size for v, size in zip(parameters.variables, parameters.sizes) if v in variables]
    # A hyperparameter's row of the prior's Hessian is full, which would prevent any compression.
    is_dense = np.repeat([size <= MAX_UNCOLORED_SIZE for size in sizes], sizes)
    # Unequal steps keep the differences from canceling.
    steps = 1e-2 * problem.prior_scales[indices] * (1.5 + np.sin(np.arange(indices.size)) / 2)
    with_priors = replace(problem, prior_weights=np.ones(problem.prior_weights.size))

    def differentiate_rows(directions: Array) -> Array:
        directions = _embed_vectors(directions, indices, parameters.size)
        return np.concatenate([problem.compute_scores(p[None], directions) for p in probes])

    def find_coupled_coordinates(masks: Array) -> Array:
        _, differences = _difference_prior_gradient(
            with_priors, probes, indices, masks * 1.0, steps[None]
        )
        return (np.abs(differences) > 0).any(axis=0) & ~is_dense

    max_uncolored_size = 3 if are_group_effects else MAX_UNCOLORED_SIZE
    with np.errstate(all="ignore"):
        return CoordinateBlock(
            parameters.size,
            indices,
            parameters.links[indices] != "identity",
            color_by_nan_propagation(
                differentiate_rows, sizes, problem.row_count, max_uncolored_size
            ),
            color_columns(find_coupled_coordinates, sizes, indices.size),
            is_dense,
        )


def _embed_vectors(vectors: Array, indices: Array, size: int) -> Array:
    embedded = np.zeros((len(vectors), size))
    embedded[:, indices] = vectors
    return embedded


def _difference_prior_gradient(
    problem: ModelProblem, theta: Array, indices: Array, directions: Array, steps: Array
) -> tuple[Array, Array]:
    """Return the gradient g, and ``g(theta - d / 2) - g(theta + d / 2)`` for each scaled d."""
    offsets = np.vstack([np.zeros(indices.size), -directions / 2, directions / 2])
    points = np.repeat(theta[:, None], len(offsets), axis=1)
    points[:, :, indices] += offsets * steps[:, None]
    flat = points.reshape(-1, theta.shape[1])
    chunk_size = max(MAX_CHUNK_ENTRIES // theta.shape[1], 1)
    chunks = [flat[k : k + chunk_size] for k in range(0, len(flat), chunk_size)]
    gradients = np.concatenate([problem.compute_prior_gradient(chunk) for chunk in chunks])
    gradients = gradients.reshape(points.shape)[..., indices]
    before, after = np.split(gradients[:, 1:], 2, axis=1)
    return gradients[:, 0], before - after
