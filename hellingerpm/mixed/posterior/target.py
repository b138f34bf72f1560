"""The posterior of a mixed model: its weighted likelihood, default priors and approximations."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hellingerpm.mixed.fitting.likelihood import MarginalLikelihood
from hellingerpm.mixed.fitting.problem import MixedProblem
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.posterior.default_priors import compute_prior_scales

# The default concentration of the LKJ prior, which keeps correlations away from -1 and 1.
LKJ_CONCENTRATION = 2.0
# The scale of the half-normal prior of a standard deviation, in working units.
_SD_PRIOR_SCALE = 2.5


class GroupApproximation(NamedTuple):
    """The likelihood of each group's effects b as ``exp(b' c - b' A b / 2)``, near the fit.

    The effects of the other factors are integrated out. Samplers use it only to choose
    coordinates, in which the effects are nearly standard normal whatever their variance is.

    Attributes
    ----------
    precisions
        A, of shape (groups, size, size).
    shifts
        c at the fitted coefficients, of shape (groups, size).
    slopes
        Minus the derivative of c by the coefficients, of shape (groups * size, coefficients).
    extra_covariances
        What the groups' weights add to the covariance, of shape (groups, size, size).
    """

    precisions: Array
    shifts: Array
    slopes: Array
    extra_covariances: Array


@dataclass(frozen=True, eq=False)
class MixedTarget:
    """A posterior around a fit, whose weights are held fixed."""

    likelihood: MarginalLikelihood
    lkj_concentration: float = LKJ_CONCENTRATION

    @property
    def problem(self) -> MixedProblem:
        """The data."""
        return self.likelihood.problem

    @cached_property
    def fixed_prior(self) -> tuple[Array, Array]:
        """The center and scale of the priors of the regression's parameters, on their links."""
        theta = self.likelihood.theta[: self.problem.fixed_count]
        return compute_prior_scales(self.problem.regression, theta)

    @cached_property
    def covariances(self) -> list[Array]:
        """The fitted working covariance of each factor."""
        return self.problem.build_covariances(self.likelihood.theta)

    @cached_property
    def sd_prior_scales(self) -> list[Array]:
        """The scale of the half-normal prior of each working standard deviation."""
        return [_SD_PRIOR_SCALE * np.sqrt(own.diagonal().clip(1.0)) for own in self.covariances]

    @cached_property
    def sampling_sds(self) -> list[Array]:
        """For each working effect, the typical error of a group's own estimate of it."""
        return [
            1 / np.sqrt(np.einsum("gii->i", own.precisions) / len(own.precisions) + 1e-12)
            for own in self.approximations
        ]

    @cached_property
    def initial_roots(self) -> list[Array]:
        """Cholesky factors of the fitted covariances, moved about one error off the boundary."""
        return [
            np.linalg.cholesky(
                own + np.diag(sds**2 / factor.group_count**0.5 + 1e-9 * own.diagonal())
            )
            for factor, own, sds in zip(self.problem.factors, self.covariances, self.sampling_sds)
        ]

    @cached_property
    def approximations(self) -> list[GroupApproximation]:
        """The normal approximation of each factor's likelihood."""
        results = []
        for groups, covariance, extra in zip(
            self.likelihood.group_scores,
            self.covariances,
            self.likelihood.weighting.extra_covariances,
        ):
            variances, size = groups.conditional_variances, len(covariance)
            extra = np.zeros(variances.shape) if extra is None else extra
            solved = np.linalg.solve(
                (1 + 1e-14) * np.eye(size) - variances @ (covariance + extra),
                np.concatenate([variances, groups.scores, groups.cross_information], axis=2),
            )
            precisions = (solved[:, :, :size] + solved[:, :, :size].mT) / 2
            slopes = solved[:, :, size + 1 :].reshape(len(solved) * size, -1).copy()
            results.append(GroupApproximation(precisions, solved[:, :, size].copy(), slopes, extra))
        return results

    @cached_property
    def precision_slopes(self) -> Array:
        """The derivative of the log of the rows' information by each nuisance coordinate."""
        rows = self.likelihood.rows
        totals = [rows.differentiate_information(k).sum() for k in range(1, len(rows.scores))]
        return np.array(totals) / rows.weighted_information.sum()

    @cached_property
    def coefficient_prior(self) -> tuple[Array, Array]:
        """The matrix and the vector that map working coefficients to a standard normal prior."""
        matrix, origin = self.problem.regression.coefficient_map
        center, scale = (part[: len(origin)] for part in self.fixed_prior)
        return matrix / scale[:, None], (origin - center) / scale

    def compute_lkj_shapes(self, index: int) -> Array:
        """Return, below the diagonal, the beta shape of each canonical partial correlation.

        Independent symmetric beta variables of these shapes give the LKJ distribution (Lewandowski,
        Kurowicka and Joe, 2009). The entry of two independent effects is zero.
        """
        factor = self.problem.factors[index]
        shapes = np.zeros((factor.size, factor.size))
        for block in factor.blocks:
            for column in range(block.start, block.stop):
                shape = self.lkj_concentration + (block.stop - column - 2) / 2
                shapes[column + 1 : block.stop, column] = shape
        return shapes
