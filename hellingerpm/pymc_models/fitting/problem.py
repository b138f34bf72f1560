"""The rows of a PyMC model, and the derivatives of their log densities."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.graph.coloring import MAX_JACOBIAN_ENTRIES
from hellingerpm.pymc_models.graph.observed import FixedNodes, ObservedVariable
from hellingerpm.pymc_models.graph.parameters import ParameterSpace
from hellingerpm.robust.subsets import make_dither_offsets

# The maximum number of entries in one intermediate array of a graph's evaluation.
MAX_CHUNK_ENTRIES = 500_000
# A median needs this many rows to resist one outlier.
_MIN_STRATUM_ROWS = 3


@dataclass(frozen=True, eq=False)
class ModelProblem:
    """Selected rows of each observed variable, concatenated. Row arrays are (batch, rows).

    Attributes
    ----------
    prior_weights
        The weight of each free variable's log prior: 1, or 0 to ignore it.
    prior_scales
        The approximate scale of each coordinate under the prior.
    is_dispersion
        A mask of the dispersions, whose Hellinger weights are not capped at 1.
    omits_jacobian
        A mask of the log-transformed coordinates whose prior is a density of the variable itself.
    is_scalar_parent
        A mask of the scalar variables on which an observed variable depends directly.
    fixed_nodes
        Each variable's quadrature nodes, if fixed so that the Fisher information is smooth.
    is_rounded
        Whether a rounded or tied response represents its interval.
    """

    parameters: ParameterSpace
    observed: Sequence[ObservedVariable]
    rows: Sequence[Array]
    y: Array
    prior_weights: Array
    prior_scales: Array
    is_dispersion: Array
    omits_jacobian: Array
    is_scalar_parent: Array
    fixed_nodes: Sequence[FixedNodes | None] = field(default=())
    is_rounded: bool = True

    @property
    def row_count(self) -> int:
        """The number of rows of all variables."""
        return self.y.shape[1]

    @cached_property
    def segments(self) -> list[tuple[ObservedVariable, Array, slice]]:
        """Each observed variable, its rows, and their slice of the concatenated rows."""
        bounds = np.cumsum([0, *map(len, self.rows)])
        return list(zip(self.observed, self.rows, map(slice, bounds, bounds[1:])))

    @cached_property
    def strata(self) -> list[tuple[ObservedVariable, slice | Array]]:
        """Sets of rows within which the majority is assumed clean, each with one of its variables.

        Variables with one or two rows, as a loop creates them, form one stratum for each dtype.
        """
        small = [(v, index) for v, rows, index in self.segments if rows.size < _MIN_STRATUM_ROWS]
        strata: list = [(v, i) for v, rows, i in self.segments if rows.size >= _MIN_STRATUM_ROWS]
        for is_discrete in (False, True):
            if members := [(v, index) for v, index in small if v.is_discrete == is_discrete]:
                strata.append((members[0][0], np.r_[tuple(index for _, index in members)]))
        return strata

    @cached_property
    def is_atom(self) -> Array:
        """A mask of the rows at an atom of a continuous distribution, such as censored ones."""
        return np.concatenate([v.atom_sides[rows] != 0 for v, rows, _ in self.segments])

    @cached_property
    def is_tied(self) -> Array:
        """A mask of the rows that tie at a floor or a ceiling which the model does not have."""
        return np.concatenate([v.data[rows] == v.tie[0] for v, rows, _ in self.segments])

    @cached_property
    def likelihood_strata(self) -> list[tuple[bool, slice | Array]]:
        """`strata`, split into rows with a probability (True) and rows with a density (False)."""
        result: list[tuple[bool, slice | Array]] = []
        for variable, index in self.strata:
            rows, is_atom = np.arange(self.row_count)[index], self.is_atom[index]
            if is_atom.any():
                result += [(k, rows[is_atom == k]) for k in (True, False) if k in is_atom]
            else:
                result.append((variable.is_discrete, index))
        return result

    def repeat_by_variable(self, values: Sequence | Array) -> Array:
        """Return one value for each row, given one for each observed variable."""
        return np.repeat(values, list(map(len, self.rows)))

    def select_rows(self, mask: Array) -> Self:
        """Return the problem of the rows in `mask`."""
        rows = [rows[mask[index]] for _, rows, index in self.segments]
        return replace(self, rows=rows, y=self.y[:, mask])

    def draw_row_mask(self, max_rows: int, is_eligible: Array, rng: np.random.Generator) -> Array:
        """Return a mask of at most `max_rows` random eligible rows of each variable."""
        mask = np.zeros(self.row_count, dtype=bool)
        for _, _, index in self.segments:
            mask[index][rng.permutation(np.flatnonzero(is_eligible[index]))[:max_rows]] = True
        return mask

    def dither_responses(self) -> Self:
        """Return the problem with rounded responses spread uniformly over their intervals."""
        steps = self.repeat_by_variable([v.rounding_step for v in self.observed])
        # Assigned by rank, low-discrepancy offsets cover the interval of each tied value evenly.
        offsets = make_dither_offsets(steps.size)[self.y[0].argsort(kind="stable").argsort()]
        return replace(self, y=self.y + steps * offsets, is_rounded=False)

    def fix_nodes(self, theta: Array) -> Self:
        """Return the problem with its quadrature nodes fixed at `theta`."""
        theta = self.parameters.embed_points(theta)
        nodes = [v.compute_fixed_nodes(theta, rows) for v, rows, _ in self.segments]
        return replace(self, fixed_nodes=nodes)

    def find_exact_fits(self, logp: Array) -> Array:
        """Return a mask of the batch members that fit most rows of some variable exactly."""
        masks = [
            (logp[:, index] > variable.exact_fit_logp).mean(axis=1) > 0.5
            for variable, _, index in self.segments
            if not variable.is_discrete
        ]
        return np.any([np.zeros(len(logp), dtype=bool), *masks], axis=0)

    def compute_logp(self, theta: Array) -> Array:
        """Return the log densities, with minus infinity in place of NaN."""
        theta = self.parameters.embed_points(theta)
        logp = np.hstack([v.logp(theta, self.y[:, None, i], r)[:, 0] for v, r, i in self.segments])
        return np.where(logp < np.inf, logp, -np.inf)

    def compute_log_prior(self, theta: Array, frequencies: Array | float = 1.0) -> Array:
        """Return the log prior, with each coordinate's term multiplied by its frequency."""
        terms = self.parameters.compute_log_prior_terms(theta)
        weights = np.repeat(self.prior_weights, self.parameters.sizes) * frequencies
        log_priors = terms[:, :-1] - np.where(self.omits_jacobian, theta, 0.0)
        return np.where(weights > 0, log_priors, 0.0) @ weights + terms[:, -1]

    def compute_prior_gradient(self, theta: Array) -> Array:
        """Return the gradient of `compute_log_prior`."""
        jacobian = np.repeat(self.prior_weights, self.parameters.sizes) * self.omits_jacobian
        return self.parameters.compute_prior_gradient(theta, self.prior_weights) - jacobian

    def compute_quantile_residuals(self, theta: Array, logp: Array) -> tuple[Array, Array]:
        """Return the bounds of each row's quantile residual; one array twice for points."""
        theta = self.parameters.embed_points(theta)
        bounds = [
            variable.compute_quantile_residuals(
                theta, self.y[:, None, index], rows, logp[:, None, index], self.is_rounded
            )
            for variable, rows, index in self.segments
        ]
        lower, upper = (
            np.where(np.isneginf(logp), np.inf, np.concatenate(side, axis=2)[:, 0])
            for side in zip(*bounds)
        )
        return (upper, upper) if all(low is high for low, high in bounds) else (lower, upper)

    def compute_quantiles(self, theta: Array, residuals: Array) -> Array:
        """Return the responses with the given quantile residuals."""
        theta = self.parameters.embed_points(theta)
        return np.hstack(
            [
                v.compute_quantiles(theta, residuals[:, None, i], r)[:, 0]
                for v, r, i in self.segments
            ]
        )

    def compute_mean(self, theta: Array) -> Array:
        """Return the expected responses."""
        theta = self.parameters.embed_points(theta)
        return np.hstack([v.compute_mean(theta, rows) for v, rows, _ in self.segments])

    def check_support(self, theta: Array, directions: Array) -> None:
        """Raise a ValueError if the support of a variable depends on a parameter."""
        theta, directions = self._embed(theta, directions)
        for variable, rows, _ in self.segments:
            variable.check_support(theta, rows[:50], directions)

    def compute_scores(self, theta: Array, directions: Array) -> Array:
        """Return directional derivatives of the log densities: (batch, directions, rows)."""
        theta, directions = self._embed(theta, directions)
        y = np.broadcast_to(self.y, (len(theta), self.row_count))[:, None]
        scores = [_compute_scores(v, theta, y[..., i], r, directions) for v, r, i in self.segments]
        return np.concatenate(scores, axis=3)[:, 0]

    def compute_scores_and_factors(self, theta: Array, directions: Array) -> tuple[Array, Array]:
        """Return `compute_scores`, and factors of shape (batch, nodes, directions, rows).

        A factor is the score at a quadrature node times the square root of the node's weight, so
        the sum of a row's outer products is its Fisher information.
        """
        (theta, directions), results = self._embed(theta, directions), []
        for k, (variable, rows, index) in enumerate(self.segments):
            if self.fixed_nodes:
                nodes, weights = variable.compute_nodes(theta, rows, self.fixed_nodes[k])
            elif variable.uses_monte_carlo:
                nodes, weights = variable.draw_nodes(theta, rows)
            else:
                fixed_nodes = variable.compute_fixed_nodes(theta, rows)
                nodes, weights = variable.compute_nodes(theta, rows, fixed_nodes)
            y = np.empty((len(theta), 1 + nodes.shape[1], rows.size))
            y[:, 0], y[:, 1:] = self.y[:, index], nodes
            scores = _compute_scores(variable, theta, y, rows, directions)
            multipliers = np.sqrt(weights)[..., None, :]
            scores[:, 1:] *= multipliers
            if variable.is_discrete:
                np.copyto(scores[:, 1:], 0.0, where=~(multipliers > 1e-12))
            results.append(scores)
        if len(results) > 1:
            length = max(result.shape[1] for result in results)
            padded = [
                np.pad(r, ((0, 0), (0, length - r.shape[1]), (0, 0), (0, 0))) for r in results
            ]
            results = [np.concatenate(padded, axis=3)]
        return results[0][:, 0], results[0][:, 1:]

    def _embed(self, theta: Array, directions: Array) -> tuple[Array, Array]:
        parameters = self.parameters
        return parameters.embed_points(theta), parameters.embed_directions(theta, directions)


def _compute_scores(
    variable: ObservedVariable, theta: Array, y: Array, rows: Array, directions: Array
) -> Array:
    """Return ``variable.compute_scores``, evaluated in chunks of directions."""
    count = directions.shape[1]
    if y[0].size * count > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"The {rows.size:,} rows of {variable.name!r} each depend on {count:,} "
            f"parameters. The limit is {MAX_JACOBIAN_ENTRIES // y.shape[1]:,} such pairs."
        )
    chunk_size = max(MAX_CHUNK_ENTRIES // y.size, 1)
    chunks = [directions[:, k : k + chunk_size] for k in range(0, count, chunk_size)]
    return np.concatenate([variable.compute_scores(theta, y, rows, c) for c in chunks], axis=2)
