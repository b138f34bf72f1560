"""A regression or a sample, in working coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from hellingerpm.data.design import (
    Design,
)
from hellingerpm.families.family import Family
from hellingerpm.families.links import LINKS, apply_links
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.linalg import compute_weighted_grams, compute_weighted_sums
from hellingerpm.robust.subset_search import SearchSample, make_search_sample
from hellingerpm.robust.variance.function import VarianceFunction


@dataclass(frozen=True, eq=False)
class RegressionProblem:
    """The standardized data and the family of a fit.

    A parameter vector `theta` holds the working coefficients, then the nuisance coordinates.
    With a `dispersion` design, its coefficients take the first nuisance coordinate's position.

    Attributes
    ----------
    y
        The working responses: ``(response - offset - response_shift) / response_scale`` for a
        location-scale family. A response outside the support is replaced by its `out_of_support`.
    response
        The original responses.
    counts
        Each row's positive frequency weight, or its sampling weight, with a mean of 1.
    known_values
        Each row's known parameter: its standard deviation in working units, or its trials.
    offset
        The offset of the linear predictor, or None. For a location-scale family it has already been
        subtracted from `y`.
    is_sample
        Whether parameters are reported under PyMC's names instead of as coefficients.
    relative_noise
        If not None, the design's rows and `y` have been divided by this.
    nuisance_bounds
        If not empty, they override the family's bounds.
    has_sampling_weights
        Whether `counts` are sampling weights, so that each row is one observation.
    dispersion, dispersion_terms
        The design of the first nuisance coordinate, or None, and its terms. Its first column is 1.
    dispersion_offset
        Added to the first nuisance coordinate in each row, or None.
    has_constant_dispersion
        Whether the user has ruled out a variance function.
    terms
        The name of each column of the original design.
    variance_function
        Maps a working design to the estimated factor of `relative_noise`, if there is one.
    dependence
        The clusters or the autocorrelation that standard errors and resamples allow for.
    """

    family: Family
    design: Design
    y: Array
    response: Array
    counts: Array
    known_values: Array | None
    offset: Array | None
    response_shift: float
    response_scale: float
    is_sample: bool
    relative_noise: Array | None = None
    nuisance_bounds: tuple[tuple[float, float], ...] = ()
    has_sampling_weights: bool = False
    dispersion: Design | None = None
    dispersion_terms: tuple[str, ...] = ()
    dispersion_offset: Array | None = None
    has_constant_dispersion: bool = False
    terms: tuple[str, ...] = ()
    variance_function: VarianceFunction | None = None
    dependence: RowDependence = INDEPENDENT

    @property
    def columns(self) -> Array:
        """The working design, of shape (columns, rows)."""
        return self.design.columns

    @property
    def column_count(self) -> int:
        """The number of coefficients."""
        return len(self.design.columns)

    @cached_property
    def observation_count(self) -> float:
        """The number of observations."""
        return float(self.counts.sum())

    @cached_property
    def has_unit_counts(self) -> bool:
        """Whether every row counts once."""
        return self.observation_count == self.y.size and bool((self.counts == 1).all())

    @property
    def sampling_weights(self) -> Array | None:
        """Each row's sampling weight, or None."""
        return self.counts if self.has_sampling_weights else None

    @property
    def frequencies(self) -> Array:
        """The number of observations in each row."""
        return np.ones(self.y.size) if self.has_sampling_weights else self.counts

    @cached_property
    def design_effect(self) -> float:
        """The number of rows divided by Kish's effective sample size."""
        if not self.has_sampling_weights:
            return 1.0
        return float(self.counts @ self.counts) / self.observation_count

    @property
    def dispersion_columns(self) -> Array | None:
        """The working design of the dispersion, of shape (columns, rows), or None."""
        return None if self.dispersion is None else self.dispersion.columns

    @cached_property
    def coordinate_designs(self) -> list[tuple[slice, Array | None]]:
        """Each coordinate's slice of `theta`, and its design unless it is constant."""
        designs = [self.columns, self.dispersion_columns, *[None] * len(self.family.nuisance)]
        blocks, start = [], 0
        for columns in designs[: 1 + len(self.family.nuisance)]:
            stop = start + (1 if columns is None else len(columns))
            blocks.append((slice(start, stop), columns))
            start = stop
        return blocks

    @property
    def parameter_count(self) -> int:
        """The length of `theta`."""
        return self.coordinate_designs[-1][0].stop

    def expand_scores(self, scores: Sequence[Array]) -> Array:
        """Map each coordinate's values by row to those of `theta`, of shape (parameters, rows)."""
        return np.vstack(
            [
                score if columns is None else columns * score
                for score, (_, columns) in zip(scores, self.coordinate_designs)
            ]
        )

    def assemble_matrix(self, row_matrices: Array) -> Array:
        """Sum matrices of shape (coordinates, coordinates, rows), times `counts`, in `theta`."""
        matrix = np.empty((self.parameter_count,) * 2)
        for j, (row_slice, _) in enumerate(self.coordinate_designs):
            for k, (column_slice, _) in enumerate(self.coordinate_designs):
                weights = (row_matrices[j, k] * self.counts)[None]
                matrix[row_slice, column_slice] = self.sum_cross_products(j, k, weights)[0]
        return matrix

    def sum_weighted_columns(self, weights: Array, values: Array) -> Array:
        """Return ``X' (weights * values)`` for a batch."""
        return compute_weighted_sums(self.columns, weights, values)

    def select_batch(self, keep: Array) -> RegressionProblem:
        """Return the problem of the batch entries in the mask `keep`, which all share this one."""
        return self

    def sum_cross_products(self, j: int, k: int, weights: Array) -> Array:
        """Return ``A' W B`` for the designs of coordinates `j` and `k`, for a batch of weights."""
        if j > k:
            return self.sum_cross_products(k, j, weights).mT
        left, right = self.coordinate_designs[j][1], self.coordinate_designs[k][1]
        if left is None:
            return weights.sum(axis=1)[:, None, None]
        if right is None:
            return (weights @ left.T)[:, :, None]
        if j == k:
            return compute_weighted_grams(left, weights)
        return left @ (weights[:, :, None] * right.T)

    @property
    def intercept_only(self) -> bool:
        """Whether the design is one constant column."""
        return self.column_count == 1 and self.design.constant is not None

    @cached_property
    def identically_distributed(self) -> bool:
        """Whether all rows have the same distribution."""
        offset = None if self.family.location_scale else self.offset
        varying = (self.known_values, offset, self.relative_noise, self.dispersion_offset)
        return (
            self.intercept_only
            and self.dispersion is None
            and all(values is None or (values == values[0]).all() for values in varying)
        )

    @cached_property
    def linearized(self) -> tuple[Array, Array]:
        """The design and responses of a homoscedastic linear approximation to the model."""
        if self.family.location_scale:
            if self.known_values is None:
                return self.columns, self.y
            return self.columns / self.known_values, self.y / self.known_values
        assert self.family.linearize is not None
        with np.errstate(all="ignore"):
            response = np.nan_to_num(self.family.linearize(self.y, self.known_values), nan=1e50)
        return self.columns, response if self.offset is None else response - self.offset

    @cached_property
    def predictor_unit(self) -> float:
        """The typical size of the working predictor, which has units under some links."""
        if self.family.location_scale or self.family.link not in ("identity", "sqrt"):
            return 1.0
        return float(np.median(np.abs(self.search_sample.y))) or 1.0

    @cached_property
    def search_sample(self) -> SearchSample:
        """The subsample of the linearized model that subset searches use."""
        # Integer frequencies are ties, and dithering them needs one row for each observation.
        expand_counts = not (
            self.has_sampling_weights or self.has_unit_counts or (self.counts % 1).any()
        )
        return make_search_sample(*self.linearized, self.counts, self.design.sparse, expand_counts)

    @cached_property
    def distinct_count(self) -> float:
        """The number of distinct rows if most are duplicates; otherwise `observation_count`."""
        # Duplicate rows are adjacent in the search sample.
        distinct_count = 1 + np.count_nonzero(self.search_sample.y[1:] != self.search_sample.y[:-1])
        return (
            float(distinct_count)
            if distinct_count <= self.search_sample.y.size / 2
            else self.observation_count
        )

    @cached_property
    def in_support(self) -> Array:
        """The mask of rows whose response is in the family's support."""
        if self.family.support is None:
            return np.ones(self.y.size, dtype=bool)
        return self.y != self.family.out_of_support

    @cached_property
    def first_row(self) -> RegressionProblem:
        """The problem of the first row alone; all rows of a sample have its distribution."""
        return self.take_rows(np.zeros(1, dtype=int), np.ones(1))

    @cached_property
    def pilot(self) -> RegressionProblem:
        """The problem restricted to the rows of `search_sample`."""
        return self.take_rows(self.search_sample.rows, self.search_sample.counts)

    def compute_point(self, theta: Array) -> list[Array]:
        """Return the family's point at each `theta`, of shape (batch, parameters)."""
        eta = theta[:, : self.column_count] @ self.columns
        if self.offset is not None and not self.family.location_scale:
            eta += self.offset
        return self.build_point(
            eta, theta, self.known_values, self.dispersion_columns, self.dispersion_offset
        )

    def compute_quantile_residuals(self, theta: Array) -> tuple[Array, Array]:
        """Return each row's lower and upper quantile residual at `theta`, as a batch of one."""
        y, point = self.y[None], self.compute_point(theta[None])
        with np.errstate(all="ignore"):
            return self.family.compute_quantile_residuals(
                y, point, self.family.compute_logp_and_scores(y, point)[0]
            )

    def undo_noise_scaling(self, values: Array) -> Array:
        """Undo the division by `relative_noise`, along the last axis."""
        return values if self.relative_noise is None else values * self.relative_noise

    def scale_rows(self, noise: Array) -> RegressionProblem:
        """Return the location-scale problem with each row divided by its relative `noise`."""
        return replace(
            self,
            design=replace(self.design, columns=self.columns / noise),
            y=self.y / noise,
            relative_noise=self.undo_noise_scaling(noise),
        )

    def build_point(
        self,
        eta: Array,
        theta: Array,
        known_values: Array | None,
        dispersion_columns: Array | None = None,
        dispersion_offset: Array | None = None,
    ) -> list[Array]:
        """Return the family's point for a linear predictor `eta` and the rows' other values."""
        point = [eta, *(theta[:, block].copy() for block, _ in self.coordinate_designs[1:])]
        if dispersion_columns is not None:
            point[1] = point[1] @ dispersion_columns
        if dispersion_offset is not None:
            point[1] = point[1] + dispersion_offset
        return point if known_values is None else [*point, known_values[None]]

    def take_rows(self, rows: Array | slice, counts: Array) -> RegressionProblem:
        """Return the problem of some rows, with new counts. A slice shares this one's memory."""
        return replace(
            self,
            design=_take_design_rows(self.design, rows),
            dispersion=self.dispersion and _take_design_rows(self.dispersion, rows),
            dispersion_offset=None
            if self.dispersion_offset is None
            else self.dispersion_offset[rows],
            y=self.y[rows],
            response=self.response[rows],
            counts=counts,
            dependence=self.dependence.take_rows(rows),
            known_values=None if self.known_values is None else self.known_values[rows],
            offset=None if self.offset is None else self.offset[rows],
            relative_noise=None if self.relative_noise is None else self.relative_noise[rows],
        )

    @cached_property
    def coefficient_map(self) -> tuple[Array, Array]:
        """The matrix and the vector that take working coefficients to the data's units."""
        constant = (
            np.zeros(self.column_count) if self.design.constant is None else self.design.constant
        )
        return self.response_scale * self.design.basis, self.response_shift * (
            self.design.basis @ constant
        )

    def unstandardize(self, theta: Array) -> Array:
        """Return a batch of `theta` in the data's units, still unconstrained."""
        matrix, origin = self.coefficient_map
        unconstrained = theta.copy()
        unconstrained[:, : self.column_count] = theta[:, : self.column_count] @ matrix.T + origin
        if self.family.has_free_scale:
            unconstrained[:, self.column_count] += np.log(self.response_scale)
        if self.dispersion is not None:
            block = self.coordinate_designs[1][0]
            unconstrained[:, block] = unconstrained[:, block] @ self.dispersion.basis.T
        return unconstrained

    def to_reported(self, theta: Array) -> Array:
        """Return the reported parameters for each row of `theta`."""
        values = self.unstandardize(theta)
        with np.errstate(over="ignore"):
            if self.uses_distribution_parameters:
                point = self.build_point(values[:, :1].copy(), values, self.first_row.known_values)
                named = self.family.compute_named_parameters(point)
                return np.column_stack([value[:, 0] for value in named.values()])
            for index in range(self.column_count, self.parameter_count):
                values[:, index] = LINKS[self.links[index]].inverse(values[:, index])
        return values

    def compute_reported_jacobian(self, theta: Array) -> Array:
        """Return the derivative of `to_reported` at one parameter vector."""
        if self.uses_distribution_parameters:
            step_sizes = np.maximum(1e-6, 1e-9 * np.abs(theta))
            steps = np.diag(step_sizes)
            return (self.to_reported(theta + steps) - self.to_reported(theta - steps)).T / (
                2 * step_sizes
            )
        with np.errstate(divide="ignore", over="ignore"):
            jacobian = np.diag(
                1 / apply_links(self.links, "slope", self.to_reported(theta[None])[0])
            )
        jacobian[: self.column_count, : self.column_count] = self.coefficient_map[0]
        if self.dispersion is not None:
            block = self.coordinate_designs[1][0]
            jacobian[block, block] = self.dispersion.basis
        return jacobian

    @cached_property
    def uses_distribution_parameters(self) -> bool:
        """Whether reported parameters are a nonlinear function of the predictor."""
        return self.is_sample and not self.family.location_scale

    @cached_property
    def links(self) -> tuple[str, ...]:
        """The link of each reported parameter."""
        if self.uses_distribution_parameters:
            return self.family.links
        linear_count = self.coordinate_designs[self.dispersion is not None][0].stop
        return ("identity",) * linear_count + self.family.nuisance_links[
            self.dispersion is not None :
        ]

    @cached_property
    def working_map(self) -> tuple[Array, Array]:
        """The matrix and the origin that invert `unstandardize`: ``matrix @ (raw - origin)``."""
        matrix = np.eye(self.parameter_count)
        matrix[: self.column_count, : self.column_count] = np.linalg.inv(self.coefficient_map[0])
        if self.dispersion is not None:
            block = self.coordinate_designs[1][0]
            matrix[block, block] = np.linalg.inv(self.dispersion.basis)
        return matrix, self.unstandardize(np.zeros((1, self.parameter_count)))[0]

    def from_reported(self, values: Array) -> Array:
        """Undo `to_reported`, for one vector or a batch."""
        if self.uses_distribution_parameters:
            coordinates = self.family.build_coordinates(
                [pt.as_tensor(column) for column in values.T]
            )
            unconstrained = pt.stack(coordinates, axis=-1).eval(mode="FAST_COMPILE")
        else:
            unconstrained = apply_links(
                self.links, "forward", np.where(values == 0, 1e-300, values)
            )
        matrix, origin = self.working_map
        return (unconstrained - origin) @ matrix.T


def _take_design_rows(design: Design, rows: Array | slice) -> Design:
    columns = design.columns[:, rows] if isinstance(rows, slice) else design.columns.take(rows, 1)
    return replace(design, columns=columns)
