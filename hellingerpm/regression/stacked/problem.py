"""A stack of normal regressions with equal shapes, in working coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hellingerpm.data.design import (
    CONDITIONING_TOLERANCE,
    Design,
    choose_column_transforms,
    compute_location_scale,
)
from hellingerpm.families.builtin import NORMAL
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import apply_weights, factorize_cholesky_batch
from hellingerpm.regression.problem import RegressionProblem

# Larger values, in working units, need the single fit's guards against floating-point error.
MAX_WORKING_MAGNITUDE = 1e7


@dataclass(frozen=True, eq=False)
class StackedProblem(RegressionProblem):
    """Problems that are the entries of one batch, each with its own design and unit counts.

    The design's columns and basis, `y`, and the response's shift and scale have a leading axis.
    """

    response_shift: Any
    response_scale: Any

    @property
    def column_count(self) -> int:
        """The number of coefficients."""
        return self.columns.shape[1]

    @cached_property
    def has_unit_counts(self) -> bool:
        """Always true."""
        return True

    @cached_property
    def distinct_count(self) -> float:
        """The number of rows, since a problem with many duplicates is not stacked."""
        return self.observation_count

    @cached_property
    def coordinate_designs(self) -> list[tuple[slice, Array | None]]:
        """The slices of the coefficients and of the log scale, with their designs."""
        count = self.column_count
        return [(slice(0, count), self.columns), (slice(count, count + 1), None)]

    def compute_point(self, theta: Array) -> list[Array]:
        """Return the family's point of each problem, at its row of `theta`."""
        return self.build_point(np.vecmat(theta[:, :-1], self.columns), theta, None)

    def sum_weighted_columns(self, weights: Array, values: Array) -> Array:
        """Return each problem's ``X' (weights * values)``."""
        return np.matvec(self.columns, apply_weights(weights, values))

    def sum_cross_products(self, j: int, k: int, weights: Array) -> Array:
        """Return each problem's ``A' W B`` for the designs of coordinates `j` and `k`."""
        designs = self.columns, self.counts[None, None]
        return designs[j] * weights[:, None] @ designs[k].mT

    def expand_scores(self, scores: Sequence[Array]) -> Array:
        """Map each coordinate's values by row to shape (problems, parameters, rows)."""
        return np.concatenate([self.columns * scores[0][:, None], scores[1][:, None]], axis=1)

    def assemble_matrix(self, row_matrices: Array) -> Array:
        """Sum matrices of shape (coordinates, coordinates, problems, rows) over the rows."""
        return np.block(
            [[self.sum_cross_products(j, k, row_matrices[j, k]) for k in (0, 1)] for j in (0, 1)]
        )

    def select_batch(self, keep: Array) -> StackedProblem:
        """Return the stack of the problems in the mask `keep`."""
        return replace(
            self,
            design=replace(self.design, columns=self.columns[keep], basis=self.design.basis[keep]),
            y=self.y[keep],
            response=self.response[keep],
            response_shift=self.response_shift[keep],
            response_scale=self.response_scale[keep],
        )

    def to_reported(self, theta: Array) -> Array:
        """Return each problem's coefficients and scale in the data's units."""
        beta = self.response_scale[:, None] * theta[:, :-1]
        if self.design.constant is not None:
            beta += self.response_shift[:, None] * self.design.constant
        scale = self.response_scale * np.exp(theta[:, -1])
        return np.column_stack([np.matvec(self.design.basis, beta), scale])

    def compute_reported_jacobian(self, theta: Array) -> Array:
        """Return the derivative of `to_reported` for each problem."""
        jacobian = np.zeros((*theta.shape, theta.shape[1]))
        jacobian[:, :-1, :-1], jacobian[:, -1, -1] = self.design.basis, np.exp(theta[:, -1])
        return self.response_scale[:, None, None] * jacobian


def make_stacked_problems(X: Array, y: Array) -> list[tuple[Array, StackedProblem]]:
    """Standardize finite data of shapes (problems, rows, columns) and (problems, rows).

    Return the indices and the stack of the problems with each pattern of continuous and constant
    columns. Those that `standardize_design` would orthogonalize or refuse are omitted.
    """
    variables = np.concatenate([X.mT, y[:, None]], axis=1)
    center, scale, continuous = (
        values.reshape(len(y), -1)
        for values in compute_location_scale(variables.reshape(-1, y.shape[1]), 0.5)
    )
    patterns, pattern_indices = np.unique(
        continuous + 2 * (scale == 0), axis=0, return_inverse=True
    )
    stacks = []
    for index, pattern in enumerate(patterns):
        is_continuous, constants = pattern == 1, np.flatnonzero(pattern > 1)
        # Without a constant column, indicators may span an intercept.
        is_supported = is_continuous.all() or (constants.size == 1 and pattern.size > 2)
        if is_supported and is_continuous[-1]:
            indices = np.flatnonzero(pattern_indices == index)
            with np.errstate(all="ignore"):
                stack = _standardize_stack(
                    variables[indices], center[indices], scale[indices], is_continuous, constants
                )
                is_regular = _find_regular_problems(stack)
            stacks.append((indices[is_regular], stack.select_batch(is_regular)))
    return [(indices, stack) for indices, stack in stacks if indices.size]


def _standardize_stack(
    variables: Array, center: Array, scale: Array, continuous: Array, constants: Array
) -> StackedProblem:
    """Build the stack of `variables`, whose last is the response."""
    center, scale = choose_column_transforms(center, scale, continuous, bool(constants.size))
    working, identity = (
        (variables - center[..., None]) / scale[..., None],
        np.eye(continuous.size - 1),
    )
    basis, constant = identity / scale[:, :-1, None], None
    for intercept in constants:
        basis[:, intercept] -= (center / scale)[:, :-1] / scale[:, intercept, None]
        constant = identity[intercept]
    design = Design(working[:, :-1], basis, constant, continuous[:-1])
    return StackedProblem(
        NORMAL, design, working[:, -1], variables[:, -1], np.ones(variables.shape[2]),
        None, None, center[:, -1], scale[:, -1], False,
    )  # fmt: skip


def _find_regular_problems(stack: StackedProblem) -> Array:
    """Return the mask of the problems that are well conditioned and have moderate values."""
    gram = stack.columns @ stack.columns.mT
    norms = np.sqrt(gram.diagonal(axis1=1, axis2=2))
    is_full_rank = factorize_cholesky_batch(gram) == stack.column_count
    pivots = (gram.diagonal(axis1=1, axis2=2) / norms).min(axis=1)
    shifts = np.abs(stack.response_shift / stack.response_scale)
    magnitudes = np.max([norms.max(axis=1), np.abs(stack.y).max(axis=1), shifts], axis=0)
    return is_full_rank & (pivots > CONDITIONING_TOLERANCE) & (magnitudes < MAX_WORKING_MAGNITUDE)
