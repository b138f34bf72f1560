"""A state estimate, mapped to buses and meters."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.estimation.options import REFIT_TOL
from hellingerpm.grid.estimators import subset_search
from hellingerpm.grid.estimators.ambiguity import Ambiguity, find_ambiguity
from hellingerpm.grid.estimators.least_squares import (
    StateEstimate,
    analyze_residuals,
    fit_least_squares,
)
from hellingerpm.grid.estimators.objectives import compute_affinity_weights
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.measurements.equations import MeasurementEquations
from hellingerpm.grid.measurements.mapping import MeterMapping
from hellingerpm.inference.solution import OUTLIER_WEIGHT, OptimizerPath, Solution
from hellingerpm.numerics.compilation import Array

type StateEstimator = Callable[
    [MeasurementEquations, GainMatrix, StateEstimate, OptimizerOptions], StateEstimate
]

# The dense covariance of this many buses takes 290 MB.
MAX_COVARIANCE_BUSES = 3000
# A meter is "weak" if its minimal detectable error exceeds this many sigma.
_WEAK_DETECTION_THRESHOLD = 20.0
# The weight of a row that a resample omits, which keeps every bus observable.
_MIN_RESAMPLE_COUNT = 0.01
# These end with a least-squares fit of the rows that they accept.
_REFITTING_METHODS = ("hellinger", "mle", "lnr")
_REFIT_OPTIONS = OptimizerOptions(tol=REFIT_TOL, max_iter=50)


class GridSolution(Solution):
    """`values` holds the bus angles in degrees, then the magnitudes; NaN if de-energized."""

    allows_missing_values = True

    def __init__(
        self,
        mapping: MeterMapping,
        estimate: StateEstimate,
        method: str,
        estimator: StateEstimator,
        leverages: Array,
        state_variances: Array,
        normalized_residuals: Array,
    ) -> None:
        self.mapping, self.equations, self.estimate = mapping, mapping.equations, estimate
        self.method, self.estimator = method, estimator
        self.leverages, self.state_variances = leverages, state_variances
        self.normalized_residuals = normalized_residuals
        self.values = mapping.compute_bus_voltages(estimate.state)
        self.counts = np.ones(len(self.equations.form))
        self.converged, self.n_iter = estimate.converged, len(estimate.steps) - 1
        self.refits_accepted = method in _REFITTING_METHODS

    def compute_weights(self) -> Array:
        accepted = self.estimate.accepted
        weights = accepted.astype(float)
        if self.method not in ("mle", "lnr"):
            # Clip, since the search does not flip a row whose cost change is within its tolerance.
            weights, max_outlier_weight = (
                compute_affinity_weights(self.normalized_residuals),
                np.nextafter(OUTLIER_WEIGHT, 0),
            )
            weights = np.where(
                accepted, weights.clip(OUTLIER_WEIGHT), weights.clip(0, max_outlier_weight)
            )
        return self.mapping.broadcast_to_meters(weights, 1.0)

    def compute_fitted(self) -> Array:
        return self.mapping.predict_meters(self.estimate.state)

    def compute_residuals(self) -> Array:
        return self.mapping.readings - self.compute_fitted()

    def compute_variances(self) -> Array:
        if not self.refits_accepted:
            return np.full(self.values.size, np.nan)
        return self.mapping.bus_map.power(2) @ self.state_variances + 0 * self.values

    def compute_covariance(self) -> Array:
        if (bus_count := self.values.size // 2) > MAX_COVARIANCE_BUSES:
            raise ValueError(
                f"cov is dense, and limited to {MAX_COVARIANCE_BUSES:,} buses; this network has "
                f"{bus_count:,}. Use se, or predict for the interval of a flow."
            )
        gain, bus_map = self.equations.allocate_gain(), self.mapping.bus_map
        analyze_residuals(self.equations, gain, self.estimate.state, self.estimate.accepted)
        inverse = np.diag(self.equations.free.astype(float))
        for column in inverse:
            column[:] = gain.solve(column)
        covariance, unknown = bus_map @ (bus_map @ inverse).T, np.isnan(self.compute_variances())
        covariance[unknown], covariance[:, unknown] = np.nan, np.nan
        return covariance

    def compute_affinity(self) -> float:
        return (
            self._evaluate_affinity(self.estimate.state) if self.method == "hellinger" else np.nan
        )

    def _evaluate_affinity(self, state: Array) -> float:
        return float(compute_affinity_weights(self.equations.compute_residuals(state)).mean())

    def get_path(self) -> OptimizerPath:
        states, _, step_norms = zip(*self.estimate.steps)
        return OptimizerPath(
            np.array([self.mapping.compute_bus_voltages(state) for state in states]),
            np.array([self._evaluate_affinity(state) for state in states]),
            np.array(step_norms),
        )

    @cached_property
    def ambiguity(self) -> Ambiguity:
        """The rows and states that differ under alternative subsets of nearly equal cost."""
        if self.converged and self.refits_accepted and not self.estimate.accepted.all():
            return find_ambiguity(self.equations, self.estimate)
        no_states = np.zeros_like(self.equations.free)
        return Ambiguity([], np.zeros_like(self.estimate.accepted), no_states, no_states)

    def compute_detectable_errors(self) -> Array:
        """Return the error, in its own sigma, at which each row would be rejected."""
        variances = subset_search.compute_residual_variances(self.leverages, self.estimate.accepted)
        # The residual sensitivity of an accepted row is 1 - leverage, which equals its variance.
        sensitivity = np.where(self.estimate.accepted, variances, 1 / variances)
        return np.where(
            np.isinf(variances), np.inf, np.sqrt(subset_search.REJECTION_PENALTY / sensitivity)
        )

    def classify_meters(self) -> Array:
        """Return "good", "bad", "ambiguous", "weak", "critical" or "unused" for each meter."""
        accepted, detectable = self.estimate.accepted, self.compute_detectable_errors()
        shared = np.bincount(self.mapping.row[self.mapping.row >= 0]) > 1
        verdicts = np.select(
            [
                self.ambiguity.rows | (shared & ~accepted),
                ~accepted,
                np.isinf(detectable),
                detectable > _WEAK_DETECTION_THRESHOLD,
            ],
            ["ambiguous", "bad", "critical", "weak"],
            "good",
        )
        return self.mapping.broadcast_to_meters(verdicts, "unused")

    def refit_weighted(self, counts: Array) -> Array:
        if not self.refits_accepted:
            raise ValueError(
                f"A {self.method} fit has only the residual and parametric bootstraps."
            )
        gain, values = self.equations.allocate_gain(), np.empty((len(counts), self.values.size))
        for draw, weights in enumerate(np.maximum(counts, _MIN_RESAMPLE_COUNT)):
            weights = weights * self.ambiguity.select_accepted_rows(self.estimate.accepted, weights)
            fit = fit_least_squares(
                self.equations, gain, self.estimate.state, weights, _REFIT_OPTIONS
            )
            values[draw] = self._get_refit_values(fit)
        return values

    def refit_simulated(self, kind: str, rng: np.random.Generator, size: int) -> Array:
        equations, (state, accepted) = self.equations, (self.estimate.state, self.estimate.accepted)
        gain, expected = equations.allocate_gain(), equations.predict(state)
        residual_pool = self.normalized_residuals[
            accepted & np.isfinite(self.compute_detectable_errors())
        ]
        if kind == "residual" and not residual_pool.size:
            raise ValueError("Every meter is critical, so there are no residuals to resample.")
        values = np.empty((size, self.values.size))
        for draw in range(size):
            if kind == "residual":
                noise = rng.choice(residual_pool - residual_pool.mean(), len(expected))
            else:
                noise = rng.standard_normal(len(expected))
            # Rejected meters keep their gross errors.
            reading = np.where(accepted, expected, equations.reading) + equations.sigma * noise
            resampled = equations.replace_values(reading=reading)
            if self.refits_accepted:
                selected = self.ambiguity.select_accepted_rows(
                    accepted, rng.exponential(size=len(accepted))
                )
                values[draw] = self._get_refit_values(
                    fit_least_squares(resampled, gain, state, selected, _REFIT_OPTIONS)
                )
            else:
                values[draw] = self._get_refit_values(
                    self.estimator(resampled, gain, self.estimate, _REFIT_OPTIONS)
                )
        return values

    def _get_refit_values(self, fit: StateEstimate) -> Array | float:
        return self.mapping.compute_bus_voltages(fit.state) if fit.converged else np.nan

    def list_notes(self) -> list[str]:
        notes = []
        if self.equations.shunt_fraction == 0:
            notes.append("The injection meters count the shunts as load (shunts='load').")
        if not self.refits_accepted:
            notes.append("This method has no standard errors; use bootstrap.")
        if (
            self.method == "mle"
            and self.converged
            and (max_residual := np.abs(self.normalized_residuals).max()) > 6
        ):
            notes.append(
                f"A normalised residual of {max_residual:.3g} indicates bad data. Least squares "
                "rejects no meter; method='hellinger' does."
            )
        return notes


def build_solution(
    mapping: MeterMapping,
    estimate: StateEstimate,
    method: str,
    estimator: StateEstimator,
    gain: GainMatrix,
) -> GridSolution:
    """Run the residual analysis at `estimate`, and return the solution that holds it."""
    equations, state, accepted = mapping.equations, estimate.state, estimate.accepted
    residuals, leverages, inverse = analyze_residuals(equations, gain, state, accepted)
    if method in _REFITTING_METHODS:
        residuals = subset_search.normalize_residuals(residuals, leverages, accepted)
    else:
        residuals = equations.compute_residuals(state)
    variances = inverse.compute_variances() * equations.free
    return GridSolution(
        mapping.wrap_angles(state), estimate, method, estimator, leverages, variances, residuals
    )
