"""A mixed model in working coordinates: a regression, and the factors that group its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from hellingerpm.data.design import subsample_rows
from hellingerpm.mixed.fitting.factorization import SparsityPattern, build_sparsity_pattern
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem

# The dense tail and its inverse then take 1 GB.
MAX_CROSSED_EFFECTS = 8000
# The step of finite differences by the predictor and by the nuisance coordinates.
DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class GroupingFactor:
    """The random effects of one grouping of the rows.

    Attributes
    ----------
    codes
        The group of each row, as uint32. Every group has a row.
    columns
        The working design of the effects, of shape (size, rows).
    basis
        Maps a group's working effects to the coefficients of the columns as given.
    blocks
        The sets of correlated effects. Different sets are independent.
    """

    codes: Array
    group_count: int
    columns: Array
    basis: Array
    blocks: tuple[slice, ...]

    @property
    def size(self) -> int:
        """The number of effects in each group."""
        return len(self.columns)

    @cached_property
    def unit_matrices(self) -> Array:
        """The derivative of the covariance by each free entry, of shape (entries, size, size)."""
        entries = [
            (i, j)
            for block in self.blocks
            for i in range(block.start, block.stop)
            for j in range(block.start, i + 1)
        ]
        units = np.zeros((len(entries), self.size, self.size))
        for unit, (i, j) in zip(units, entries):
            unit[i, j] = unit[j, i] = 1.0
        return units

    @cached_property
    def row_counts(self) -> Array:
        """The number of rows in each group."""
        return np.bincount(self.codes)

    def build_covariance(self, entries: Array) -> Array:
        """Return the covariance matrix that has these free entries."""
        return (entries @ self.unit_matrices.reshape(entries.size, -1)).reshape(self.size, -1)

    def is_nested_in(self, other: GroupingFactor) -> bool:
        """Return whether each group lies within one group of `other`."""
        parents = np.empty(self.group_count, np.uint32)
        parents[self.codes] = other.codes
        return bool((parents[self.codes] == other.codes).all())


@dataclass(frozen=True, eq=False)
class MixedProblem:
    """A regression with normal random effects.

    A parameter vector `theta` holds the regression's working parameters, then the free covariance
    entries of each factor. A vector of effects holds the factors in `elimination_order`, each
    group by group.
    """

    regression: RegressionProblem
    factors: tuple[GroupingFactor, ...]

    @cached_property
    def fixed_count(self) -> int:
        """The number of coefficients and nuisance parameters."""
        return self.regression.column_count + len(self.regression.family.nuisance)

    @cached_property
    def covariance_slices(self) -> list[slice]:
        """The entries of each factor's covariance in `theta`."""
        return _make_slices([len(f.unit_matrices) for f in self.factors], self.fixed_count)

    @cached_property
    def ridge_precisions(self) -> Array:
        """The precision of the family's ridge penalty on each entry of `theta`, mostly zero."""
        own, first = self.regression.family.nuisance_precisions, self.regression.column_count
        precisions = np.zeros(self.covariance_slices[-1].stop)
        precisions[first : first + len(own)] = own
        return precisions

    @cached_property
    def group_sizes(self) -> list[Array]:
        """The number of observations in each group of each factor."""
        return [np.bincount(factor.codes, self.regression.counts) for factor in self.factors]

    @cached_property
    def row_level_regression(self) -> RegressionProblem:
        """The regression in which only columns that vary within groups count as continuous.

        A row's leverage is measured in these. The others are a property of its group.
        """
        design = self.regression.design
        continuous = design.continuous.copy()
        for factor in self.factors:
            if factor.group_count < factor.codes.size:
                values = np.empty(factor.group_count)
                for index in np.flatnonzero(continuous):
                    values[factor.codes] = column = design.columns[index]
                    continuous[index] = (values[factor.codes] != column).any()
        return replace(self.regression, design=replace(design, continuous=continuous))

    @cached_property
    def head_factors(self) -> list[int]:
        """The chain of nested factors that leaves the fewest crossed effects, finest first."""
        factors, chains = self.factors, []
        order = sorted(range(len(factors)), key=lambda k: -factors[k].group_count)
        for position, first in enumerate(order):
            chains.append(chain := [first])
            for index in order[position + 1 :]:
                if factors[chain[-1]].is_nested_in(factors[index]):
                    chain.append(index)
        return max(chains, key=self._count_effects)

    @cached_property
    def elimination_order(self) -> list[int]:
        """The factors of the sparse head, then those of the dense tail."""
        head = self.head_factors
        return head + [index for index in range(len(self.factors)) if index not in head]

    @cached_property
    def effect_count(self) -> int:
        """The number of random effects."""
        return self._count_effects(self.elimination_order)

    @cached_property
    def effect_slices(self) -> list[slice]:
        """The effects of each factor in a vector of effects."""
        return self._order_slices([factor.size * factor.group_count for factor in self.factors])

    @cached_property
    def slot_slices(self) -> list[slice]:
        """The columns of each factor among those of all factors."""
        return self._order_slices([factor.size for factor in self.factors])

    @property
    def crossed_effect_count(self) -> int:
        """The number of effects in the dense tail."""
        return self.effect_count - self._count_effects(self.head_factors)

    @cached_property
    def pattern(self) -> SparsityPattern:
        """The sparsity pattern of the effects' precision matrix."""
        slot_count = sum(factor.size for factor in self.factors)
        indices = np.empty((slot_count, self.regression.y.size), np.uint32)
        for factor, effects, slots in zip(self.factors, self.effect_slices, self.slot_slices):
            offsets = effects.start + np.arange(factor.size)[:, None]
            indices[slots] = offsets + factor.codes * factor.size
        head_slot_count = sum(self.factors[index].size for index in self.head_factors)
        head_size = self._count_effects(self.head_factors)
        return build_sparsity_pattern(indices, head_slot_count, head_size, self.effect_count)

    @cached_property
    def is_canonical(self) -> bool:
        """Whether the curvature of each row's log density by its predictor is the Fisher one."""
        information, curvature = self._curvature_probe
        return bool(np.allclose(information, curvature, 1e-3, 0))

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether the log density is quadratic in the predictor, so Laplace's method is exact."""
        information = self._curvature_probe[0]
        return self.is_canonical and bool((information == information[0, 0]).all())

    @cached_property
    def _curvature_probe(self) -> tuple[Array, Array]:
        """The Fisher information and the observed curvature of a median row at three predictors."""
        regression, family = self.regression, self.regression.family
        supported = subsample_rows(np.flatnonzero(regression.in_support), 101)
        rows = np.full(3, supported[regression.y[supported].argsort()[supported.size // 2]])
        known = None if regression.known_values is None else regression.known_values[rows]
        y, theta = regression.y[None, rows], np.full((1, self.fixed_count), 0.3)
        # These are valid under every link, and no special case of a family with a shape.
        eta = np.array([[0.2, 0.45, 0.8]])
        below, above = (
            family.compute_logp_and_scores(y, regression.build_point(eta + step, theta, known))[1]
            for step in (-1e-3, 1e-3)
        )
        information = family.compute_information(regression.build_point(eta, theta, known))
        return information, (below - above) / 2e-3

    def build_covariances(self, theta: Array) -> list[Array]:
        """Return the working covariance matrix of each factor."""
        return [
            factor.build_covariance(theta[entries])
            for factor, entries in zip(self.factors, self.covariance_slices)
        ]

    def split_effects(self, effects: Array) -> list[Array]:
        """Return a view of shape (groups, size, columns) for each factor of (effects, columns)."""
        return [
            effects[own].reshape(factor.group_count, factor.size, -1)
            for factor, own in zip(self.factors, self.effect_slices)
        ]

    def join_effects(self, parts: Sequence[Array]) -> Array:
        """Undo `split_effects`."""
        ordered = [parts[index] for index in self.elimination_order]
        return np.concatenate([part.reshape(-1, part.shape[-1]) for part in ordered])

    def build_point(self, eta: Array, theta: Array) -> list[Array]:
        """Return the family's point for a predictor of shape (1, rows) that has no offset."""
        regression = self.regression
        if regression.offset is not None and not regression.family.location_scale:
            eta = eta + regression.offset
        return regression.build_point(eta, theta[None, : self.fixed_count], regression.known_values)

    def _count_effects(self, indices: Sequence[int]) -> int:
        return sum(self.factors[k].size * self.factors[k].group_count for k in indices)

    def _order_slices(self, sizes: Sequence[int]) -> list[slice]:
        slices = _make_slices([sizes[index] for index in self.elimination_order], 0)
        return [slices[self.elimination_order.index(index)] for index in range(len(sizes))]


def _make_slices(sizes: Sequence[int], start: int) -> list[slice]:
    bounds = list(accumulate(sizes, initial=start))
    return list(map(slice, bounds, bounds[1:]))
