"""A common interface to univariate PyMC and SciPy distributions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import find_rng_nodes
from pytensor.graph import clone_replace
from pytensor.tensor import TensorVariable
from scipy.special import ndtr, ndtri

from hellingerpm.measures.quadrature import (
    MAX_DISCRETE_NODES,
    build_continuous_quadrature,
    compute_panel_edges,
    find_discrete_nodes,
)
from hellingerpm.numerics.compilation import Array, build_function

_PILOT_DRAW_COUNT = 2000
_MASS_TOLERANCE = 1e-4


def is_distribution(value: Any) -> bool:
    """Return whether `value` is a PyMC or SciPy distribution rather than data."""
    return isinstance(value, TensorVariable) or any(
        hasattr(value, name) for name in ("logpdf", "logpmf", "dist")
    ) and not hasattr(value, "__len__")  # fmt: skip


class DistributionAdapter:
    """A distribution's log density and sampler, with quantiles computed by quadrature.

    It implements the part of the `Family` interface that `build_marginal_grid` uses, and ignores
    the `point` argument.
    """

    component_count = 0
    make_uniform_nodes = None

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = source, name
        if not is_distribution(source) or isinstance(source, type) or callable(source):
            raise TypeError(
                f"{name} must be a distribution with its parameters, such as pm.Normal.dist(0, 1) "
                f"or scipy.stats.norm(0, 1); got a {type(source).__name__}."
            )
        self.is_symbolic = isinstance(source, TensorVariable)
        if self.is_symbolic and source.ndim:
            raise ValueError(f"{name} must be one univariate distribution, but it has a shape.")
        try:
            self.pilot_draws = self.draw_values(_PILOT_DRAW_COUNT, np.random.default_rng(0))
        except (ValueError, NotImplementedError, AttributeError) as error:
            raise ValueError(
                f"{name} must be one univariate distribution with valid parameters."
            ) from error
        if self.pilot_draws.shape != (_PILOT_DRAW_COUNT,) or np.isnan(self.pilot_draws).any():
            raise ValueError(f"{name} must be one univariate distribution with valid parameters.")
        if self.is_symbolic:
            self.discrete = source.dtype.startswith("int")
        else:
            # SciPy's newer classes have both methods, and no mass at a point if continuous.
            pmf = getattr(source, "pmf", None)
            self.discrete = pmf is not None and bool(pmf(self.pilot_draws[0]) > 0)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.endswith("_function")}

    def draw_values(self, size: int, rng: np.random.Generator) -> Array:
        """Return `size` random values."""
        if self.is_symbolic:
            function, generator_count = self._draw_function
            # A copy has separate storage, which makes the call thread-safe.
            values = function.copy()(size, *rng.spawn(generator_count))[0]
        elif hasattr(self.source, "rvs"):
            values = self.source.rvs(size=size, random_state=rng)
        else:
            values = self.source.sample(size, rng=rng)
        return np.asarray(values, dtype=np.float64)

    def compute_logp(self, y: Array) -> Array:
        """Return the log density at `y`, with -inf where it is undefined or infinite."""
        with np.errstate(all="ignore"):
            if self.is_symbolic:
                logp = self._logp_function(y.ravel())[0].reshape(y.shape)
            else:
                logp = self.source.logpmf(y) if self.discrete else self.source.logpdf(y)
        in_support = np.isfinite(logp) & ((y == np.floor(y)) | (not self.discrete))
        return np.where(in_support, logp, -np.inf)

    def compute_probabilities(self, nodes: Array, weights: Array) -> Array:
        """Return the probability at each quadrature node; raise unless they sum to 1."""
        mass = weights * np.exp(self.compute_logp(nodes))
        if not abs(mass.sum() - 1) < _MASS_TOLERANCE:
            raise ValueError(
                f"The density of {self.name} integrates to {mass.sum():.5g}. It must have no atoms "
                f"if continuous, span at most {MAX_DISCRETE_NODES:,} integers if discrete, "
                "and be wide enough to resolve in floating point."
            )
        return mass

    @cached_property
    def probability_table(self) -> tuple[Array, Array]:
        """Sorted nodes, and the probability of each."""
        nodes, weights = build_shared_quadrature([self])
        mass = self.compute_probabilities(nodes, weights)
        return nodes[mass > 0], mass[mass > 0] / mass.sum()

    def broadcast_point(self, point: Sequence[Array], shape: tuple[int, ...]) -> Sequence[Array]:
        """Return `point` unchanged."""
        return point

    def compute_logp_and_scores(self, y: Array, point: Sequence[Array] = ()) -> list[Array]:
        """Return a list of the log density alone: there are no free parameters."""
        return [self.compute_logp(y)]

    def compute_quantiles(self, scores: Array, point: Sequence[Array] = ()) -> Array:
        """Return the quantiles at the probabilities ``ndtr(scores)``."""
        nodes, mass = self.probability_table
        if self.discrete:
            return nodes[np.searchsorted(np.cumsum(mass), ndtr(scores)).clip(max=nodes.size - 1)]
        return np.interp(scores, self._compute_node_scores(0.5), nodes)

    def compute_quantile_residuals(
        self, y: Array, point: Sequence[Array] = (), logp: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the lower and upper quantile residual of each value of `y`."""
        nodes = self.probability_table[0]

        def interpolate_scores(fraction: float) -> Array:
            scores = np.interp(y, nodes, self._compute_node_scores(fraction))
            return np.where(self.compute_logp(y) > -np.inf, scores, np.inf)

        lower = interpolate_scores(0.0 if self.discrete else 0.5)
        return lower, interpolate_scores(1.0) if self.discrete else lower

    def _compute_node_scores(self, fraction: float) -> Array:
        """Return ``ndtri(P(Y < node) + fraction * P(Y = node))`` for each node."""
        mass = self.probability_table[1]
        lower_tail = np.cumsum(mass) - (1 - fraction) * mass
        upper_tail = np.cumsum(mass[::-1])[::-1] - fraction * mass
        tail_score = ndtri(np.minimum(lower_tail, upper_tail).clip(1e-300))
        return np.where(lower_tail < upper_tail, tail_score, -tail_score)

    @cached_property
    def _draw_function(self) -> tuple[Any, int]:
        """The compiled sampler, and the number of generators that it takes after the size."""
        size = pt.lscalar()
        variable = change_dist_size(self.source, (size,))
        generators = {rng: rng.type() for rng in find_rng_nodes([variable])}
        inputs, draws = [size, *generators.values()], clone_replace(variable, generators)
        return build_function(inputs, [draws], "FAST_COMPILE"), len(generators)

    @cached_property
    def _logp_function(self) -> Any:
        y = pt.dvector()
        logp = pm.logp(self.source, y)
        if find_rng_nodes([logp]):
            raise ValueError(f"{self.name} must have fixed parameters, not random ones.")
        return build_function([y], [logp], "FAST_COMPILE")


def build_shared_quadrature(distributions: Sequence[DistributionAdapter]) -> tuple[Array, Array]:
    """Return nodes and weights for `distributions`, which are all discrete or all continuous."""
    if distributions[0].discrete:
        nodes = np.unique(
            np.concatenate(
                [
                    find_discrete_nodes(distribution.pilot_draws, distribution.compute_logp)
                    for distribution in distributions
                ]
            )
        )
        return nodes, np.ones(nodes.size)
    edges = np.unique(
        np.concatenate(
            [compute_panel_edges(distribution.pilot_draws) for distribution in distributions]
        )
    )
    return build_continuous_quadrature(
        edges, [distribution.compute_logp for distribution in distributions]
    )
