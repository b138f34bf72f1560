"""Weighted least squares state estimation, and its residual analysis."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions, maximize_objective
from hellingerpm.grid.estimators.objectives import (
    REJECTED_WEIGHT,
    LeastSquaresObjective,
)
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.linalg.sparse_inverse import SparseInverse
from hellingerpm.grid.measurements.equations import (
    MeasurementEquations,
)
from hellingerpm.numerics.compilation import Array

type IterationHistory = tuple[tuple[Array, float, float], ...]


@dataclass(frozen=True)
class StateEstimate:
    """A state, its accepted rows, and the (state, affinity, step norm) of each iteration."""

    state: Array
    accepted: Array
    converged: bool
    steps: IterationHistory


class ResidualAnalysis(NamedTuple):
    """The residuals, leverages and sparse inverse of the model linearized at an estimate."""

    residuals: Array
    leverages: Array
    inverse: SparseInverse


def fit_least_squares(
    equations: MeasurementEquations,
    gain: GainMatrix,
    start: Array,
    counts: Array,
    options: OptimizerOptions,
) -> StateEstimate:
    """Minimize ``sum(counts * r**2)`` from `start`, where r is the weighted residual."""
    options = replace(options, tol=max(options.tol, 10 * equations.roundoff_step_norm))
    result = maximize_objective(
        LeastSquaresObjective(equations, gain, counts.astype(float)), start[None], options
    )
    return StateEstimate(result.theta[0], counts > 0, bool(result.converged[0]), result.path)


def analyze_residuals(
    equations: MeasurementEquations, gain: GainMatrix, state: Array, accepted: Array
) -> ResidualAnalysis:
    """Linearize at `state`, and return the residuals and leverages of that linear fit."""
    residuals, jacobian = equations.linearize(state)
    gain.factorize(jacobian, np.where(accepted, 1.0, REJECTED_WEIGHT))
    # Remove the convergence error, which would resemble a gross error in a high-leverage row.
    residuals -= jacobian @ gain.solve(jacobian.T @ (accepted * residuals))
    inverse = gain.compute_sparse_inverse(jacobian)
    return ResidualAnalysis(residuals, inverse.compute_leverages(), inverse)
