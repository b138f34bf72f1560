"""The estimate of a mixed model, as `Fit` uses it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from hellingerpm.data.tables import format_labels
from hellingerpm.estimation.options import REFIT_TOL, HellingerOptions
from hellingerpm.inference.solution import OUTLIER_WEIGHT, OptimizerPath, Solution
from hellingerpm.mixed.fitting.estimators import MixedEstimate, fit_hellinger, fit_likelihood
from hellingerpm.mixed.fitting.newton import MIN_LOG_SCALE
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.mixed.groupings import Grouping
from hellingerpm.mixed.parameters import get_effect_basis, to_reported
from hellingerpm.mixed.resampling import (
    build_group_dependence,
    resample_groups,
    simulate_responses,
    take_rows,
)
from hellingerpm.mixed.uncertainty import Uncertainty
from hellingerpm.numerics.compilation import Array

# The summary lists rows and groups below this weight.
_LISTED_WEIGHT = 0.99
_REPORTED_OVERDISPERSION = 1.2


@dataclass(frozen=True)
class Estimator:
    """A method, "hellinger" or "mle", with its options."""

    method: str
    restricted: bool
    options: HellingerOptions

    def fit(self, problem: MixedProblem) -> MixedEstimate:
        """Apply the method."""
        if self.method == "hellinger":
            return fit_hellinger(problem, self.options)
        return fit_likelihood(problem, self.restricted, self.options)

    def refit(self, problem: MixedProblem) -> MixedEstimate | None:
        """Apply the method at the tolerance of resamples. Return None if it fails."""
        options = replace(self.options, tol=self.options.tol or REFIT_TOL)
        try:
            estimate = replace(self, options=options).fit(problem)
        except ValueError:
            # A resample may be empty, or impossible under the link.
            return None
        return estimate if estimate.converged else None


class MixedSolution(Solution):
    """An estimate, with the estimator that refits it and the labels that its notes need."""

    def __init__(
        self,
        estimate: MixedEstimate,
        estimator: Estimator,
        groupings: Sequence[Grouping],
        row_labels: pd.Index,
    ) -> None:
        self.estimate, self.estimator = estimate, estimator
        self.groupings, self.row_labels = groupings, row_labels
        self.problem, self.theta = estimate.likelihood.problem, estimate.likelihood.theta
        self.counts = self.problem.regression.counts
        self.converged, self.n_iter = estimate.converged, len(estimate.path)
        self.values = to_reported(self.problem, self.theta[None])[0]
        self.dependence = build_group_dependence(self.problem)
        self.uncertainty = Uncertainty(estimate, self.values)

    def compute_weights(self) -> Array:
        """Return each row's weight. That of its group is separate."""
        return self.estimate.row_weights

    def compute_group_weights(self) -> list[Array]:
        """Return the weights of each factor's groups, none above that of its heaviest row."""
        results = []
        for factor, weights in zip(self.problem.factors, self.estimate.group_weights):
            heaviest = np.zeros(factor.group_count)
            np.maximum.at(heaviest, factor.codes, self.estimate.row_weights)
            results.append(np.minimum(weights, heaviest))
        return results

    def compute_group_effects(self) -> list[Array]:
        """Return each factor's conditional modes in the data's units, of shape (groups, size)."""
        return [
            effects[:, :, 0] @ get_effect_basis(self.problem, index).T
            for index, effects in enumerate(self.estimate.likelihood.effects)
        ]

    def compute_group_effect_errors(self) -> list[Array]:
        """Return the standard errors of those modes, the error of the coefficients included."""
        likelihood, errors = self.estimate.likelihood, []
        for index, (roots, groups) in enumerate(
            zip(likelihood.design.cholesky_factors, likelihood.group_scores)
        ):
            remainder = np.eye(roots.shape[1]) - roots.mT @ groups.variances @ roots
            loadings = get_effect_basis(self.problem, index) @ roots
            errors.append(np.sqrt(np.vecdot(loadings @ remainder, loadings).clip(0)))
        return errors

    def compute_fitted(self) -> Array:
        """Return each row's expected response, given the effects of its groups."""
        regression, point = self.problem.regression, self.estimate.likelihood.rows.point
        if not regression.family.location_scale:
            return regression.family.compute_mean(point)[0]
        fitted = regression.response_shift + regression.response_scale * point[0][0]
        return fitted if regression.offset is None else fitted + regression.offset

    def compute_residuals(self) -> Array:
        """Return each row's response minus its fitted value."""
        return self.problem.regression.response - self.compute_fitted()

    def compute_log_likelihood(self) -> float:
        """Return the maximized log-likelihood in the data's units, or NaN for a Hellinger fit."""
        if self.estimator.method != "mle":
            return np.nan
        regression, value = self.problem.regression, self.estimate.likelihood.value
        if self.estimator.restricted:
            value += np.linalg.slogdet(regression.coefficient_map[0])[1]
        return float(value - regression.observation_count * np.log(regression.response_scale))

    def compute_covariance(self) -> Array:
        """Return the covariance of the reported parameters."""
        with np.errstate(all="ignore"):
            return self.uncertainty.covariance

    def compute_degrees_of_freedom(self) -> Array | float:
        """Return Satterthwaite's degrees of freedom."""
        with np.errstate(all="ignore"):
            return self.uncertainty.degrees_of_freedom if self.converged else np.inf

    def compute_exact_bounds(self, tail: float) -> Array | None:
        """Return bounds that remain valid where a variance is zero."""
        with np.errstate(all="ignore"):
            return self.uncertainty.compute_bounds(tail) if self.converged else None

    def compute_affinity(self) -> float:
        """Return the affinity of the rows' predictive residuals with the normal density."""
        residuals = self.estimate.row_residuals
        return np.nan if residuals is None else float(residuals.density.table.affinity[0])

    def get_path(self) -> OptimizerPath:
        """Return the iterates. The affinity is recorded only at the last."""
        thetas, lengths = map(np.array, zip(*self.estimate.path))
        affinity = np.append(np.full(lengths.size - 1, np.nan), self.compute_affinity())
        return OptimizerPath(to_reported(self.problem, thetas), affinity, lengths)

    def check_bootstrap(self, kind: str) -> None:
        """Refuse the Bayesian bootstrap, since a group has no fractional frequency."""
        if kind == "bayesian":
            raise ValueError(
                'A mixed model has no kind="bayesian". Use "pairs", which resamples whole groups, '
                '"residual" or "parametric".'
            )

    def refit_weighted(self, counts: Array) -> Array:
        """Refit with other frequencies of the rows within their groups."""
        return self._refit(
            take_rows(self.problem, np.flatnonzero(own), own[own > 0]) for own in counts
        )

    def refit_normalized(self, counts: Array) -> Array:
        """Refit without scaling `counts`, which would change the size of the groups."""
        return self.refit_weighted(counts)

    def refit_resampled(
        self, kind: str, rng: np.random.Generator, replicate_count: int
    ) -> tuple[Array, Array]:
        """Return the refits to resampled groups, and each row's frequency in them."""
        problems, counts = zip(
            *(resample_groups(self.problem, rng) for _ in range(replicate_count))
        )
        return self._refit(problems), np.array(counts)

    def refit_simulated(self, kind: str, rng: np.random.Generator, replicate_count: int) -> Array:
        """Refit to new effects and responses."""
        with np.errstate(all="ignore"):
            return self._refit(
                simulate_responses(self.estimate, kind, rng) for _ in range(replicate_count)
            )

    def _refit(self, problems: Iterable[MixedProblem]) -> Array:
        estimates = map(self.estimator.refit, problems)
        thetas = [own.likelihood.theta if own else self.theta * np.nan for own in estimates]
        return to_reported(self.problem, np.array(thetas))

    @cached_property
    def _notes(self) -> list[str]:
        notes, weights = [], self.compute_weights()
        if (partial := (weights >= OUTLIER_WEIGHT) & (weights < _LISTED_WEIGHT)).any():
            notes.append(f"Downweighted rows: {_list_lightest(self.row_labels, weights, partial)}.")
        for grouping, weights in zip(self.groupings, self.compute_group_weights()):
            rejected = weights < OUTLIER_WEIGHT
            for title, mask in (
                ("Rejected", rejected),
                ("Downweighted", ~rejected & (weights < _LISTED_WEIGHT)),
            ):
                if mask.any():
                    listed = _list_lightest(grouping.labels, weights, mask)
                    notes.append(f"{title} groups of {grouping.name}: {listed}.")
        if not self.converged:
            cause = (
                "If the predictors or the groups separate the responses, no finite estimate exists."
            )
            return [cause] if self.problem.regression.family.discrete else notes
        for index, block, _ in self.uncertainty.boundary_blocks:
            grouping = self.groupings[index]
            subject = f"{', '.join(grouping.terms[block])} by {grouping.name}"
            notes.append(
                f"The variance of {subject} is zero: the groups differ no more than noise explains."
                if block.stop - block.start == 1
                else f"The covariance of {subject} is singular: a combination of them is constant."
            )
        regression = self.problem.regression
        if (
            regression.family.has_free_scale
            and self.theta[regression.column_count] < MIN_LOG_SCALE + 0.1
        ):
            notes.append(
                "The rows lie exactly on their groups' fits, so the noise is at its lower bound."
            )
        if (dispersion := self.uncertainty.overdispersion) >= _REPORTED_OVERDISPERSION:
            notes.append(
                f"Within groups the responses vary {dispersion:.1f} times as much as the family "
                "allows. The weights and the coefficients' errors allow for that. To model it, add "
                "an effect for each row."
            )
        return notes

    def list_notes(self) -> list[str]:
        """List the rows and groups without full weight, singular covariances and overdispersion."""
        with np.errstate(all="ignore"):
            return self._notes


def _list_lightest(labels: pd.Index, weights: Array, mask: Array) -> str:
    """Return the number of marked labels, and the labels in increasing order of weight."""
    indices = np.flatnonzero(mask)
    ordered = labels[indices[weights[indices].argsort(kind="stable")]]
    return f"{indices.size:,} ({format_labels(ordered, 20)})"
