"""An observed variable of a PyMC model: its validation, residuals and quadrature rules."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions.truncated import TruncatedRV
from scipy.special import softmax

from hellingerpm.families.quantile_residuals import (
    compute_continuous_residuals,
    compute_discrete_residuals,
)
from hellingerpm.families.rounding import detect_rounding_step, find_atom
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.graph.interpreter import Interpreter
from hellingerpm.pymc_models.graph.row_distribution import RowDistribution, compute_batch_shapes
from hellingerpm.pymc_models.graph.structure import find_data_arrays, get_distribution_parameters

# With fewer rows, a start without the tied ones would rest on too few.
_MIN_TIE_ROWS = 30
_FIXED_NODE_COUNT = 11
# Up to this many categories, expectations are exact sums.
_MAX_ENUMERATED_CATEGORIES = 30


class FixedNodes(NamedTuple):
    """Quadrature nodes that do not move with the parameters; weights are density times width."""

    values: Array
    log_widths: Array


class ObservedVariable(RowDistribution):
    """A `RowDistribution` together with the properties of its responses.

    Each response is a point, an atom of the distribution, or an interval: rounded, or tied with
    many others at a floor or a ceiling.

    Attributes
    ----------
    is_selected
        Whether the rows were chosen by their responses; see `mark_selected_variables`.
    """

    is_selected = False

    def check_shape(self) -> None:
        """Raise a ValueError unless the distribution's parameters broadcast to the data's shape."""
        if not self.is_elementwise:
            return
        arguments, core_ndims = zip(*get_distribution_parameters(self.full_variable))
        shapes = compute_batch_shapes(self.parameters, arguments, core_ndims)
        with suppress(ValueError):
            if np.broadcast_shapes(self.shape, *shapes) == self.shape:
                return
        raise ValueError(
            f"The data of {self.name!r} have the shape {self.shape}, but the parameters of its "
            f"distribution have {' and '.join(map(str, shapes))}."
        )

    def check_cdf(self) -> None:
        """Raise a ValueError unless the distribution has a CDF, which quantile residuals need."""
        try:
            self.log_cdf  # noqa: B018
        except NotImplementedError:
            raise ValueError(
                f"PyMC has no CDF for the distribution of {self.name!r}, and the Hellinger weights "
                "need one. Choose another distribution, or give pm.CustomDist a logcdf."
            ) from None

    def check_support(self, theta: Array, rows: Array, directions: Array) -> None:
        """Raise a ValueError if the support depends on a parameter: its score has a mean."""
        if self.is_discrete:
            return
        if self.uses_monte_carlo:
            values, weights = self.draw_nodes(theta, rows)
        else:
            values, weights = self.compute_nodes(theta, rows, None)
        scores = self.compute_scores(theta, values, rows, directions)[0]
        is_resolved = np.ptp(values[0], axis=0) > 1e-9 * np.abs(values[0]).max(axis=0)
        mean, mean_square = (
            (weights[:, None] * power).sum(axis=0)[:, is_resolved] for power in (scores, scores**2)
        )
        if ((mean**2).sum(axis=1) > 0.95 * mean_square.sum(axis=1)).any():
            raise ValueError(
                f"A free variable bounds the values of {self.name!r}, so only the extreme rows "
                "inform it. Fix the bound, or choose a distribution with unbounded support."
            )

    @cached_property
    def rounding_step(self) -> float:
        """The step to which continuous responses were rounded if many of them tie; else 0."""
        y = self.data[np.isfinite(self.data) & self.is_complete.ravel()]
        if self.is_discrete or 2 * np.unique(y).size > y.size:
            return 0.0
        # The noise may be much smaller than the responses' own spread, so any step counts.
        return detect_rounding_step(
            y, np.ones(y.size), y - np.quantile(y, 0.5, method="lower"), 0.0
        )

    @cached_property
    def atom_sides(self) -> Array:
        """-1 or 1 for each response at a lower or an upper atom, as when censored; else 0.

        The density is positive at such an atom, and zero at the adjacent float.
        """
        if self.is_discrete or self.is_elementwise:
            return np.zeros(self.data.size, dtype=int)
        y = np.array([self.data, *(np.nextafter(self.data, end) for end in (-np.inf, np.inf))])
        logp = self.logp(self.parameters.prior_draws[:8], y, np.arange(self.data.size))
        is_lower, is_upper = (np.isfinite(logp[:, :1]) & ~np.isfinite(logp[:, 1:])).any(axis=0)
        return 1 * is_upper - is_lower

    @cached_property
    def tie(self) -> tuple[float, int]:
        """A value at the floor (-1) or ceiling (1) that has many responses but no atom; or 0."""
        y = self.data[np.isfinite(self.data)]
        if (
            self.is_discrete
            or y.size < _MIN_TIE_ROWS
            or self.rounding_step
            or self.atom_sides.any()
        ):
            return np.nan, 0
        atom = find_atom(y, np.ones(y.size))
        if atom is None or np.unique(y).size <= self.parameters.size + 2:
            return np.nan, 0
        # Outliers may lie beyond a floor, but the other responses are mostly on one side.
        balance = np.sign(atom.value - y[~atom.mask]).mean()
        return (atom.value, int(np.sign(balance))) if abs(balance) > 0.5 else (np.nan, 0)

    @cached_property
    def support(self) -> tuple[float, Array | float]:
        """The bounds of the responses: 0 or minus infinity; and 1, the trials or infinity."""
        rows, theta = np.arange(self.data.size), self.parameters.center[None]
        if self.category_count:
            return 0.0, self.category_count - 1.0
        if isinstance(self.op, (pm.Binomial, pm.BetaBinomial)):
            trials = self.op.dist_params(self.row_variable.owner)[0]
            return 0.0, self._build_row_function(trials, self.value)(theta, rows[None], rows)[0, 0]
        logp = self.logp(theta, np.array([[-1.0], [-1e-9], [1.001], [1e3]]), rows[:1])[0, :, 0]
        is_bounded = (
            self.is_elementwise and not self.is_discrete and not np.isfinite(logp[2:]).any()
        )
        is_signed = np.isfinite(logp[: 2 - self.is_discrete]).any() or np.median(self.data) < 0
        return (-np.inf, np.inf) if is_signed else (0.0, 1.0 if is_bounded else np.inf)

    @property
    def is_event_indicator(self) -> bool:
        """Whether the responses only record that an event did or did not occur in its row's time.

        All are censored, or all are Bernoulli ones, or they are the zeros and ones of a Poisson.
        """
        if isinstance(self.op, pm.Poisson):
            return bool(self.data.max() == 1)
        return bool(
            (self.data == 1).all() if isinstance(self.op, pm.Bernoulli) else self.atom_sides.all()
        )

    @property
    def is_location_scale(self) -> bool:
        """Whether the responses or their logarithms are symmetric about a location."""
        return self.is_normal or isinstance(
            self.op, (pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)
        )

    @cached_property
    def exact_fit_logp(self) -> float:
        """The log density at which the scale is e⁻²⁷, or 2e-12, of a typical response."""
        magnitudes = np.abs(self.data[self.data != 0])
        return 27.0 - np.log(np.median(magnitudes) if magnitudes.size else 1.0)

    @cached_property
    def predictors(self) -> list[Array]:
        """The data arrays with more than two entries on which the distribution depends."""
        arrays = find_data_arrays([self.full_variable]).values()
        return [array for array in arrays if array.size > 2]

    def compute_quantile_residuals(
        self, theta: Array, y: Array, rows: Array, logp: Array, is_rounded: bool
    ) -> tuple[Array, Array]:
        """Return Φ⁻¹(F) at both ends of each response's interval; one array twice for points."""
        if is_rounded and self.rounding_step:
            ends = (self.log_cdf(theta, y + h * self.rounding_step, rows) for h in (-0.5, 0.5))
            lower, upper = map(compute_continuous_residuals, ends)
            return lower, upper
        log_cdf = self.log_cdf(theta, y, rows)
        if self.is_discrete:
            return compute_discrete_residuals(log_cdf, logp)
        upper = compute_continuous_residuals(log_cdf)
        if self.atom_sides.any():
            left_limit = self.log_cdf(theta, np.nextafter(y, -np.inf), rows)
            return compute_continuous_residuals(left_limit), upper
        value, side = self.tie
        if not (side and is_rounded):
            return upper, upper
        # Tied responses are spread over the tail, like censored ones, or they would be a spike.
        unbounded = np.where(y == value, side * np.inf, upper)
        return np.minimum(upper, unbounded), np.maximum(upper, unbounded)

    @property
    def is_normal(self) -> bool:
        """Whether the responses or their logarithms are normal."""
        return isinstance(self.op, (pm.Normal, pm.LogNormal))

    @cached_property
    def hermite_rule(self) -> tuple[Array, Array]:
        """Gauss-Hermite nodes and weights as columns. Three are exact for normal information."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(3 if self.is_normal else 7)
        return nodes[:, None], weights[:, None] / weights.sum()

    def compute_fixed_nodes(self, theta: Array, rows: Array) -> FixedNodes | None:
        """Return nodes that cover each row's distribution, or None if `hermite_rule` applies."""
        # Nodes that move with the parameters would jump at an atom, such as a censoring bound.
        if self.truncated_counts is not None:
            grid = _compute_count_grid(self.truncated_counts, theta, rows, minimum=1.0)
            zeros = np.zeros_like(grid.values[:, :1])
            return FixedNodes(*(np.concatenate([zeros, part], axis=1) for part in grid))
        if not self.is_elementwise and not self.category_count:
            residuals, weights = np.polynomial.hermite_e.hermegauss(_FIXED_NODE_COUNT)
            values = self.compute_quantiles(theta, residuals[:, None], rows)
            return FixedNodes(values, np.log(weights)[:, None] - self.logp(theta, values, rows))
        if not self.is_discrete:
            return None
        if self.category_count:
            zeros = np.zeros((len(theta), 1, rows.size))
            return FixedNodes(zeros + np.arange(self.category_count)[:, None], zeros)
        return _compute_count_grid(self, theta, rows)

    @cached_property
    def truncated_counts(self) -> RowDistribution | None:
        """This distribution if it is of truncated counts, or the positive part of a count hurdle.

        PyMC draws them by rejection, which is slow, and fails where the bound is improbable.
        """
        if not self.is_discrete:
            return None
        if isinstance(self.op, TruncatedRV):
            return self
        # A mixture's first two inputs are the generator and the weights.
        components = self.full_variable.owner.inputs[2:]
        match [part.owner and part.owner.op for part in components]:
            case [pm.DiracDelta.rv_type(), TruncatedRV()]:
                data = self.data.reshape(self.shape)
                return RowDistribution(self.parameters, self.name, components[1], data)
        return None

    def compute_nodes(
        self, theta: Array, rows: Array, fixed_nodes: FixedNodes | None
    ) -> tuple[Array, Array]:
        """Return the nodes and weights of a quadrature over each row's distribution."""
        if fixed_nodes is None:
            residuals, weights = self.hermite_rule
            return self.compute_quantiles(theta, residuals, rows), weights
        values = np.broadcast_to(fixed_nodes.values, (len(theta), *fixed_nodes.values.shape[1:]))
        log_mass = self.logp(theta, values, rows) + fixed_nodes.log_widths
        return values, softmax(np.nan_to_num(log_mass, nan=-np.inf), axis=1)

    @cached_property
    def uses_monte_carlo(self) -> bool:
        """Whether expectations use random draws, because quantiles would need root finding."""
        has_nodes = self.is_elementwise if self.is_discrete else self.inverse_cdf is not None
        if self.category_count or has_nodes or self.truncated_counts is not None:
            return False
        try:
            self.draw_responses(self.parameters.center[None], np.random.default_rng(0))
        except NotImplementedError, ValueError:
            return False
        return True

    def draw_nodes(self, theta: Array, rows: Array) -> tuple[Array, Array]:
        """Return seeded draws in place of `compute_nodes`: about 8,000 over the rows and batch."""
        count = int(np.clip(8000 // (rows.size * len(theta)), 4, 64))
        values = np.full((len(theta), count, rows.size), np.nan)
        for point, point_values in zip(theta, values):
            with suppress(ValueError, pm.exceptions.TruncationError):
                draws = self.draw_responses(np.tile(point, (count, 1)), np.random.default_rng(0))
                point_values[:] = draws[:, rows]
        return values, np.full((count, 1), 1 / count)

    def compute_mean(self, theta: Array, rows: Array) -> Array:
        """Return the expected responses, of shape (batch, rows)."""
        if self.analytic_mean is not None:
            return self.analytic_mean(theta, np.zeros((1, 1)), rows)[:, 0]
        if self.is_discrete:
            values, weights = self.compute_nodes(theta, rows, self.compute_fixed_nodes(theta, rows))
            return (values * weights).sum(axis=1)
        # Truncation at 4 keeps this finite for a distribution without a mean.
        residuals = np.linspace(-4.0, 4.0, 33)[:, None]
        weights = softmax(-(residuals**2) / 2)
        return (self.compute_quantiles(theta, residuals, rows) * weights).sum(axis=1)

    @cached_property
    def category_count(self) -> int:
        """The number of values that a response can take if they can be enumerated; else 0."""
        if not isinstance(self.op, pm.Categorical):
            return 2 * isinstance(self.op, pm.Bernoulli)
        parameters, probabilities = self.parameters, self.full_variable.owner.inputs[-1]
        evaluate = Interpreter(parameters.values, [probabilities.shape[-1]])
        count = int(evaluate(*parameters.split_vector(parameters.center))[0])
        return count if count <= _MAX_ENUMERATED_CATEGORIES else 0


def _compute_count_grid(
    distribution: RowDistribution, theta: Array, rows: Array, minimum: float = 0.0
) -> FixedNodes:
    """Return evenly spaced counts of at least `minimum`, around each row's center."""
    center = distribution.support_point(theta, np.zeros((len(theta), 1, rows.size)), rows)
    # A normal density's maximum is 0.4 / sd.
    step = np.round(0.4 * np.exp(-distribution.logp(theta, center, rows))).clip(1, 1 + center / 4)
    step = np.floor(np.nan_to_num(step, nan=1.0))
    values = np.maximum(center - 4 * step, minimum) + step * np.arange(_FIXED_NODE_COUNT)[:, None]
    return FixedNodes(values, np.broadcast_to(np.log(step), values.shape))
