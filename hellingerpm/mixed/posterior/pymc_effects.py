"""The PyMC variable of one factor's effects, in coordinates that are nearly standard normal.

The linear algebra of the small matrices is unrolled into elementwise operations over the groups.
A matrix is a nested list of such vectors, and a triangular one is lower.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from hellingerpm.mixed.posterior.target import GroupApproximation
from hellingerpm.numerics.compilation import Array

type Matrix = list[list[Any]]


def _factorize(get_entry: Callable[[int, int], Any], size: int) -> Matrix:
    factor: Matrix = []
    for i in range(size):
        row: list[Any] = []
        factor.append(row)
        for j in range(i + 1):
            total = get_entry(i, j) - sum(row[k] * factor[j][k] for k in range(j))
            row.append(total / factor[j][j] if j < i else pt.sqrt(total))
    return factor


def _solve(factor: Matrix, vector: list[Any]) -> list[Any]:
    solution: list[Any] = []
    for row, value in zip(factor, vector):
        solution.append((value - sum(a * b for a, b in zip(row, solution))) / row[-1])
    return solution


def _solve_transpose(factor: Matrix, vector: list[Any]) -> list[Any]:
    solution = list(vector)
    for i in reversed(range(len(factor))):
        later = sum(factor[j][i] * solution[j] for j in range(i + 1, len(factor)))
        solution[i] = (vector[i] - later) / factor[i][i]
    return solution


def _multiply_transpose(factor: Matrix, vector: list[Any]) -> list[Any]:
    size = len(factor)
    return [sum(factor[j][i] * vector[j] for j in range(i, size)) for i in range(size)]


def _to_working_columns(effects: TensorVariable, basis: Array) -> list[Any]:
    return [effects @ row for row in np.linalg.inv(basis)]


def _factorize_group_covariances(root: TensorVariable, approximation: GroupApproximation) -> Matrix:
    """Return the Cholesky factor of each group's covariance, its weight's excess included."""
    extras, covariance = approximation.extra_covariances, root @ root.T
    return _factorize(
        lambda i, j: covariance[i, j] * (1 + 1e-12 * (i == j)) + extras[:, i, j], extras.shape[1]
    )


class ConditionalTransform(Transform):
    """Standardizes effects under their approximate distribution given the parameters.

    It is the centered parameterization for a group with much data and the non-centered one for a
    group with little, so the posterior has no funnel. See `effect_kernels.transform_effects`.
    """

    name = "conditional"
    ndim_supp = 2

    def __init__(self, approximation: GroupApproximation, basis: Array) -> None:
        self.approximation, self.basis = approximation, basis

    def _build(self, *inputs: Any) -> tuple[Matrix, Matrix, list[Any]]:
        root, ratio, change = inputs[-3:]
        precisions, shifts, slopes, _ = self.approximation
        own, size = _factorize_group_covariances(root, self.approximation), shifts.shape[1]
        factor = _factorize(
            lambda i, j: float(i == j) + ratio * sum(
                own[a][i] * precisions[:, a, b] * own[b][j]
                for a in range(i, size)
                for b in range(j, size)
            ),
            size,
        )  # fmt: skip
        moved = [ratio * (shifts[:, k] - pt.dot(slopes[k::size], change)) for k in range(size)]
        return own, factor, _solve(factor, _multiply_transpose(own, moved))

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the standardized coordinates of effects."""
        own, factor, means = self._build(*inputs)
        spherical = _solve(own, _to_working_columns(value, self.basis))
        return pt.stack([a - b for a, b in zip(_multiply_transpose(factor, spherical), means)], 1)

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the effects at standardized coordinates."""
        own, factor, means = self._build(*inputs)
        spherical = _solve_transpose(factor, [mean + value[:, k] for k, mean in enumerate(means)])
        working = [sum(a * b for a, b in zip(row, spherical)) for row in own]
        return pt.stack(working, 1) @ self.basis.T

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        """Return the log determinant of the Jacobian of `backward`."""
        own, factor, _ = self._build(*inputs)
        logs = sum(pt.log(a[-1] / b[-1]) for a, b in zip(own, factor))
        return pt.sum(logs + np.linalg.slogdet(self.basis)[1])


def add_effects_variable(
    name: str,
    approximation: GroupApproximation,
    basis: Array,
    root: TensorVariable,
    ratio: TensorVariable,
    change: TensorVariable,
    dims: tuple[str, ...],
) -> TensorVariable:
    """Add effects: `basis` times working ones whose covariance is ``root @ root.T``.

    Their log density allows for the groups' weights, and their prior draws do not. `ratio` is the
    rows' precision over the fitted one, and `change` the working coefficients less the fitted ones.
    """
    transform, shape = ConditionalTransform(approximation, basis), approximation.shifts.shape

    def build_logp(value: TensorVariable, root: TensorVariable, *others: Any) -> TensorVariable:
        own = _factorize_group_covariances(root, approximation)
        spherical = _solve(own, _to_working_columns(value, basis))
        terms = (u**2 / 2 + pt.log(row[-1] * np.sqrt(2 * np.pi)) for u, row in zip(spherical, own))
        return -pt.sum(sum(terms) + np.linalg.slogdet(basis)[1])

    return pm.CustomDist(
        name,
        root,
        ratio,
        change,
        logp=build_logp,
        random=lambda root, *others, rng, size: rng.normal(size=shape) @ (basis @ root).T,
        support_point=lambda variable, size, *inputs: transform.backward(pt.zeros(shape), *inputs),
        signature=f"(q,q),(),(p)->({shape[0]},{shape[1]})",
        default_transform=transform,
        dims=dims,
    )
