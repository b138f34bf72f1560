"""The uncontaminated model that a study samples from, with its true parameter values."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from hellingerpm.families.builtin import FAMILIES
from hellingerpm.measures.distributions import DistributionAdapter
from hellingerpm.measures.information import compute_row_information, compute_total_information
from hellingerpm.measures.parametric import (
    check_numbers,
    check_parameter_names,
    compute_coordinates,
)
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.validation import check_choice, check_positive
from hellingerpm.robustness.data import StudyData, make_coefficient_labels, read_finite_vector

# Beyond this normal score quantiles lose precision, so responses are extrapolated.
_MAX_QUANTILE_SCORE = 6.0


class Population:
    """A sample's distribution, or a regression on independent standard normal predictors.

    Parameters
    ----------
    family : str, default "normal"
        Any univariate family of `Model`. The studies fit it, unless a method names another.
    coef : vector, optional
        The intercept, then a slope for each predictor. Without it, the population is a sample's.
    trials : int, optional
        For the binomial family.
    **parameters : float
        The other parameters, named as in `Fit.params`. By default `mu` is 0 and `sigma` is 1.

    Examples
    --------
    >>> Population()
    >>> Population("gamma", alpha=2, beta=1)
    >>> Population(coef=[0, 1], sigma=0.5)
    """

    def __init__(
        self, family: str = "normal", *, coef: Any = None, trials: Any = None, **parameters: float
    ) -> None:
        check_choice("family", family, FAMILIES)
        self.family = FAMILIES[family]
        if (trials is not None) != (self.family.known_parameter == "n"):
            raise ValueError("trials must be given with family='binomial', and only with it.")
        self.model_keywords: dict[str, Any] = {"family": family}
        if trials is not None:
            check_positive("trials", trials, integer=True)
            self.model_keywords["trials"] = trials
        names = list(self.family.parameter_names if coef is None else self.family.nuisance)
        defaults = {"mu": 0.0, "sigma": 1.0} if self.family.location_scale else {}
        values = {key: value for key, value in defaults.items() if key in names} | check_numbers(
            parameters
        )
        check_parameter_names(values, names, family)
        parameter_values = np.array([values[name] for name in names])
        if coef is None:
            self.terms: tuple[str, ...] = ()
            coordinates, self._jacobian = compute_coordinates(self.family, values)
            self.coef, self._nuisance, self.truth = (
                coordinates[:1],
                coordinates[1:],
                parameter_values,
            )
        else:
            for name in names:
                check_positive(name, values[name])
            self.coef, self._nuisance = read_finite_vector("coef", coef), np.log(parameter_values)
            if self.coef.size < 2:
                raise ValueError("coef needs an intercept and a slope. For a sample, omit it.")
            self.terms = ("Intercept", *(f"x{j}" for j in range(1, self.coef.size)))
            self.truth = np.r_[self.coef, parameter_values]
            self._jacobian = np.diag(np.r_[np.ones(self.coef.size), 1 / parameter_values])
        self.labels = (*make_coefficient_labels(self.terms), *names)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value:g}" for name, value in zip(self.labels, self.truth))
        return f"Population({self.family.name!r}, {values})"

    def draw_data(
        self, size: int, rng: np.random.Generator, errors: DistributionAdapter | None = None
    ) -> StudyData:
        """Return random rows; `errors` replaces a sample's distribution or a regression's noise."""
        X = np.column_stack([np.ones(size), rng.standard_normal((size, self.coef.size - 1))])
        if errors is None:
            return self._build_data(X, self.family.draw_responses(self._compute_point(X), rng)[0])
        return self._build_data_from_errors(X, errors.draw_values(size, rng))

    def make_quantile_sample(
        self, size: int, errors: DistributionAdapter | None = None
    ) -> StudyData:
        """Return a deterministic sample of `size` rows at equally spaced quantiles."""
        scores, half_design = (
            ndtri((np.arange(size) + 0.5) / size),
            self.make_balanced_design(size // 2),
        )
        # Antithetic pairs: each design row occurs with the scores z and -z.
        X = np.vstack(
            [half_design, np.tile(self.make_design_row(), (size % 2, 1)), half_design[::-1]]
        )
        if errors is None:
            return self._build_data(X, self.compute_quantiles(X, scores))
        return self._build_data_from_errors(X, errors.compute_quantiles(scores))

    def make_balanced_design(self, size: int) -> Array:
        """Return a design whose predictors have exactly the population's means and covariance."""
        slope_count = self.coef.size - 1
        if not slope_count:
            return np.ones((size, 1))
        points = ndtri(qmc.Halton(slope_count, rng=0).random(size))
        points -= points.mean(axis=0)
        left_vectors, _, right_vectors = np.linalg.svd(points, full_matrices=False)
        return np.column_stack([np.ones(size), left_vectors @ right_vectors * np.sqrt(size)])

    def make_design_row(self, leverage: float = 0.0, column: int = 1) -> Array:
        """Return the mean design row, with predictor `column`, if it exists, set to `leverage`."""
        return np.where(np.arange(self.coef.size) == column, leverage, np.eye(self.coef.size)[0])

    def compute_quantiles(self, X: Array, scores: Array) -> Array:
        """Return each row's conditional quantile at the probability ``ndtr(scores)``."""
        return self.family.compute_quantiles(as_kernel_input(scores[None]), self._compute_point(X))[
            0
        ]

    def compute_responses(self, X: Array, scores: Array) -> Array:
        """Return responses in the support, about `scores` standard deviations from the model."""
        family = self.family
        if family.location_scale:
            return X @ self.coef + np.exp(self._nuisance[0]) * scores
        # Clip the predictors: an inverse link would overflow at high leverage.
        X, clipped_scores = X.clip(-3, 3), scores.clip(-_MAX_QUANTILE_SCORE, _MAX_QUANTILE_SCORE)
        clipped_responses, excess = (
            self.compute_quantiles(X, clipped_scores),
            np.abs(scores - clipped_scores),
        )
        if not excess.any():
            return clipped_responses
        y = (
            clipped_responses
            + excess
            * (clipped_responses - self.compute_quantiles(X, 0 * scores))
            / _MAX_QUANTILE_SCORE
        )
        y = np.round(y) if family.discrete else y
        if family.support is None:
            return y
        # Where extrapolation leaves the support, decay toward zero instead.
        decayed_responses = clipped_responses * np.exp(3 - 3 * np.minimum(1 + excess, 1e9) ** 0.25)
        fallback_responses = (
            clipped_responses
            if family.discrete
            else np.where(scores < 0, decayed_responses, clipped_responses)
        )
        return np.where(family.support(y, self._get_known_values(len(X))), y, fallback_responses)

    def compute_cramer_rao_bound(self, X: Array) -> Array:
        """Return the Cramér-Rao bound on each parameter's variance for the design `X`."""
        if self.terms and not self.family.location_scale:
            row_matrices = compute_row_information(self.family, self._compute_point(X))[0]
        else:
            row_matrices = self._common_information.repeat(len(X), axis=0)
        fisher = compute_total_information(X, row_matrices)
        return np.linalg.inv(self._jacobian.T @ fisher @ self._jacobian).diagonal()

    @cached_property
    def _common_information(self) -> Array:
        return compute_row_information(
            self.family, self._compute_point(self.make_design_row()[None])
        )[0]

    def _get_known_values(self, size: int) -> Array | None:
        trials = self.model_keywords.get("trials")
        return None if trials is None else np.full(size, float(trials))

    def _compute_point(self, X: Array) -> list[Array]:
        point = [(X @ self.coef)[None], *(np.full((1, 1), value) for value in self._nuisance)]
        known_values = self._get_known_values(len(X))
        return point if known_values is None else [*point, known_values[None]]

    def _build_data(self, X: Array, y: Array) -> StudyData:
        return StudyData(X, y, self.terms, self.labels, self.model_keywords)

    def _build_data_from_errors(self, X: Array, errors: Array) -> StudyData:
        return self._build_data(X, X @ self.coef + errors if self.terms else errors)

    def relabel_data(self, data: StudyData) -> StudyData:
        """Return `data` with the parameter labels and model keywords of this population."""
        return replace(data, labels=self.labels, model_keywords=self.model_keywords)


def as_population(population: Any) -> Population:
    """Return the user's population, or by default that of a standard normal sample."""
    if population is None:
        return Population()
    if not isinstance(population, Population):
        raise TypeError(f"population must be a Population; got {type(population).__name__}.")
    return population
