"""The `Family` class: a PyMC distribution parameterized by unconstrained coordinates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy.special import log_ndtr, ndtr, ndtri

from hellingerpm.families.kernels import FamilyKernels
from hellingerpm.families.links import LINKS
from hellingerpm.families.quantile_residuals import (
    compute_continuous_residuals,
    compute_discrete_residuals,
    interpolate_residuals,
)
from hellingerpm.families.tabulated_cdf import TabulatedDistribution, make_knots
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.root_finding import find_count_quantiles, find_real_quantiles

# The number of draws that position the knots of a tabulated CDF.
_TABULATION_DRAW_COUNT = 500
# Resampled quantile residuals are clipped here; beyond it 1 - CDF has few significant digits.
_MAX_RESAMPLED_RESIDUAL = 7.0
_HERMITE_NODE_COUNT = 9


@dataclass(frozen=True, eq=False)
class Family:
    """A univariate distribution, indexed by a linear predictor and shared nuisance parameters.

    The methods take a `point`: the linear predictor, of shape (batch, rows); then the unconstrained
    value of each nuisance parameter, of shape (batch, 1); then, if `known_parameter` is set, its
    value in each row, of shape (1, rows). The callable fields take the same arguments.

    Attributes
    ----------
    name
        The value of the `family` argument that selects this family.
    distribution
        The PyMC distribution class.
    parameters
        Returns the keywords of ``distribution.dist`` as tensors.
    nuisance
        Names of the parameters besides the predictor.
    nuisance_links
        The link from each of them to its coordinate in a regression; "log" by default.
    link
        The link from the location of the responses to the predictor.
    links
        The link, "identity", "log" or "logit", of each free keyword of `parameters`.
    coordinates
        The inverse of `parameters`, where `links` alone is not. Takes the free keywords in order.
    fisher
        Returns the upper triangle of one row's Fisher information, in row-major order. If an entry
        or the function is None, the outer product of the scores is used instead.
    known_parameter
        The keyword whose value is given for each row, such as the binomial ``n``.
    support
        Maps the responses and the known values (or None) to a mask of those in the support.
    support_text
        Describes the support in error messages.
    linearize
        Maps the responses and the known values (or None) approximately to the predictor's scale.
    initial_nuisance
        Returns initial nuisance coordinates from the linearized responses' location and scale.
    exact_quantile_residual
        The quantile residual Phi^-1(F(y)) in closed form. Takes the response, then the point.
    exact_quantile
        Its inverse, for arrays. Takes the quantile residual, then the point.
    mean
        The expected response, where PyMC defines none. Takes arrays.
    surrogate_logp, log_cdf
        Replace PyMC's graphs, where those are not elementwise. Take the response, then the point.
    smoothed_logp
        A differentiable approximation of a nonsmooth log density, for the Hellinger fit.
    majorizer_curvature
        The curvature of a quadratic majorizer of the negative log density, for families in which
        Fisher scoring can overshoot. Takes arrays.
    propose_starts
        Yields candidate initial coordinates for a sample, given its values and their counts.
    make_uniform_nodes
        For a parameter-dependent support: maps scalar coordinates to evenly spaced quadrature nodes
        that extend beyond the support.
    location_scale
        Whether the predictor and the first nuisance parameter have the response's units.
    nuisance_bounds
        Soft bounds on each nuisance coordinate, where the likelihood may have no finite maximizer.
    nuisance_precisions
        If not empty, the precision of a ridge penalty on each nuisance coordinate.
    has_chosen_link
        Whether `link` is not the family's default.
    level_count
        The number of categories of a binary or ordinal response, or zero.
    overdispersed
        For a family with no dispersion, the family that adds one.
    component_count
        The number of components of a mixture, or zero.
    constructor
        For a family that is not built in, a cached function and the arguments that build it.
    """

    name: str
    distribution: Any
    parameters: Callable[..., dict[str, TensorVariable]]
    nuisance: tuple[str, ...] = ()
    nuisance_links: tuple[str, ...] = ()
    link: str = "identity"
    links: tuple[str, ...] = ("identity", "log")
    coordinates: Callable[..., Sequence[TensorVariable]] | None = None
    fisher: Callable[..., Sequence[Any]] | None = None
    known_parameter: str | None = None
    support: Callable[[Array, Array | None], Array] | None = None
    support_text: str = "any real number"
    linearize: Callable[[Array, Array | None], Array] | None = None
    initial_nuisance: Callable[[float, float], Sequence[float]] = lambda location, scale: ()
    exact_quantile_residual: Callable[..., TensorVariable] | None = None
    exact_quantile: Callable[..., Array] | None = None
    mean: Callable[..., Array] | None = None
    surrogate_logp: Callable[..., TensorVariable] | None = None
    smoothed_logp: Callable[..., TensorVariable] | None = None
    majorizer_curvature: Callable[..., Array] | None = None
    log_cdf: Callable[..., TensorVariable] | None = None
    propose_starts: Callable[[Array, Array], Iterable[Any]] | None = None
    make_uniform_nodes: Callable[..., Array] | None = None
    location_scale: bool = False
    nuisance_bounds: tuple[tuple[float, float], ...] = ()
    nuisance_precisions: tuple[float, ...] = ()
    has_chosen_link: bool = False
    level_count: int = 0
    overdispersed: Family | None = None
    component_count: int = 0
    constructor: tuple[Callable[..., Family], tuple] | None = None

    # The working value of a response outside the support. Its density is zero.
    out_of_support: ClassVar[float] = -1.0
    # Whether some responses are atoms or intervals on a continuous scale, which have no density.
    has_atoms: ClassVar[bool] = False
    # Whether responses are angles.
    periodic: ClassVar[bool] = False

    def __reduce__(self) -> tuple:
        # Unpickling returns the cached instance, so that its compiled kernels are reused.
        return self.constructor or (_get_builtin_family, (self.name, self.known_parameter))

    def __post_init__(self) -> None:
        if not self.nuisance_links:
            object.__setattr__(self, "nuisance_links", ("log",) * len(self.nuisance))
        if self.constructor is None:
            _BUILTIN_REGISTRY.setdefault((self.name, self.known_parameter), self)

    def dist(self, *point: TensorVariable) -> TensorVariable:
        """Return the PyMC random variable at a symbolic point."""
        return self.distribution.dist(**self.parameters(*point))

    def logp(
        self, y: TensorVariable, *point: TensorVariable, exact: bool = False
    ) -> TensorVariable:
        """Return the symbolic log density: `smoothed_logp` if it is set, unless `exact`."""
        if self.smoothed_logp is not None and not exact:
            return self.smoothed_logp(y, *point)
        if self.surrogate_logp is not None:
            return self.surrogate_logp(y, *point)
        return pm.logp(self.dist(*point), y)

    def build_log_cdf(self, y: TensorVariable, *point: TensorVariable) -> TensorVariable:
        """Return the symbolic log CDF."""
        return self.log_cdf(y, *point) if self.log_cdf else pm.logcdf(self.dist(*point), y)

    @cached_property
    def discrete(self) -> bool:
        """Whether responses are integers."""
        return bool(self.dist(*self.kernels.symbols[1:]).dtype.startswith("int"))

    @property
    def has_free_scale(self) -> bool:
        """Whether the first nuisance parameter is a scale in the response's units."""
        return self.location_scale and self.known_parameter is None

    @property
    def has_dispersion(self) -> bool:
        """Whether the first nuisance parameter sets the variance of the responses."""
        return self.nuisance_links[:1] == ("log",) and not self.level_count

    @property
    def has_linear_predictor(self) -> bool:
        """Whether the first coordinate is a location, so that the family has a regression."""
        return self.propose_starts is None

    @property
    def is_normal(self) -> bool:
        """Whether the model is linear with normal errors."""
        return self.distribution is pm.Normal and self.location_scale

    @property
    def has_degrees_of_freedom(self) -> bool:
        """Whether the last nuisance parameter is a Student-t's `nu`."""
        return self.distribution is pm.StudentT

    @property
    def is_ordinal(self) -> bool:
        """Whether responses are the codes of ordered levels, with a threshold between each two."""
        return self.level_count > 0 and self.support is None

    def mask_responses(self, y: Array, known_values: Array | None) -> Array:
        """Return `y`, with `out_of_support` in place of each response outside the support."""
        if self.support is None:
            return y
        return np.where(self.support(y, known_values), y, self.out_of_support)

    def build_coordinates(self, values: Sequence[TensorVariable]) -> Sequence[TensorVariable]:
        """Return the predictor and nuisance coordinates of symbolic free parameters."""
        if self.coordinates is not None:
            return self.coordinates(*values)
        return [LINKS[link].symbolic(value) for link, value in zip(self.links, values)]

    def compute_logp_and_scores(self, y: Array, point: Sequence[Array]) -> Sequence[Array]:
        """Return the log density of `y`, then its derivative with respect to each coordinate."""
        return self.kernels.density(y, *point)

    def compute_quantile_residuals(
        self, y: Array, point: Sequence[Array], logp: Array
    ) -> tuple[Array, Array]:
        """Return Phi^-1(F(y-)) and Phi^-1(F(y)); for a continuous family they are equal."""
        if self.exact_quantile_residual is not None:
            residual = self.kernels.quantile_residual(y, *point)[0]
            return residual, residual
        if self.kernels.log_cdf is None:
            cdf = [
                table.compute_cdf(values)
                for table, values in zip(self._tabulate_distributions(point), y)
            ]
            return (ndtri(cdf),) * 2
        log_cdf = self.kernels.log_cdf(y, *point)[0]
        if self.discrete:
            return compute_discrete_residuals(log_cdf, logp)
        residual = compute_continuous_residuals(log_cdf)
        return residual, residual

    def compute_quantiles(self, residuals: Array, point: Sequence[Array]) -> Array:
        """Return F^-1(Phi(residuals)), of shape (batch, rows)."""
        if self.exact_quantile is not None:
            with np.errstate(all="ignore"):
                return self.exact_quantile(residuals, *point)
        if self.location_scale and self.exact_quantile_residual is not None:
            negative_inverse_scale = self.kernels.quantile_residual(
                as_kernel_input(point[0]), point[0] + 1, *point[1:]
            )[0]
            return point[0] - residuals / negative_inverse_scale
        if self.kernels.quantile is not None:
            with np.errstate(all="ignore"):
                return as_kernel_input(self.kernels.quantile(ndtr(residuals), *point)[0])
        kernel = self.kernels.log_cdf
        if kernel is None:
            return np.array(
                [
                    table.compute_quantiles(ndtr(z))
                    for table, z in zip(self._tabulate_distributions(point), residuals)
                ]
            )
        find_quantiles = find_count_quantiles if self.discrete else find_real_quantiles
        return find_quantiles(lambda y: kernel(y, *point)[0], log_ndtr(residuals))

    def broadcast_point(self, point: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
        """Broadcast a single-row point to responses of the given (batch, rows) shape."""
        nuisance = point[1 : 1 + len(self.nuisance)]
        broadcast = [
            np.full(shape, point[0]),
            *(np.full((shape[0], 1), value) for value in nuisance),
        ]
        if self.known_parameter is not None:
            broadcast.append(np.full((1, shape[1]), point[-1]))
        return broadcast

    def make_cdf_knots(self, point: Sequence[Array]) -> Array:
        """Return the knots at which to tabulate the CDF of a single-row point."""
        draw_point = self.broadcast_point(point, (1, _TABULATION_DRAW_COUNT))
        return make_knots(self.draw_responses(draw_point, np.random.default_rng(0)))

    def _tabulate_distributions(self, point: Sequence[Array]) -> Iterator[TabulatedDistribution]:
        """Yield a tabulated CDF for each batch element. Only a sample's family can lack a CDF."""
        for batch_index in range(len(point[0])):
            element = [part[batch_index : batch_index + 1, :1] for part in point]

            def compute_logp(y: Array, element: list[Array] = element) -> Array:
                broadcast = self.broadcast_point(element, (1, y.size))
                return self.compute_logp_and_scores(y[None].copy(), broadcast)[0][0]

            yield TabulatedDistribution(compute_logp, self.make_cdf_knots(element))

    def resample_responses(
        self, lower: Array, upper: Array, point: Sequence[Array], rng: np.random.Generator
    ) -> Array:
        """Draw a quantile residual from each interval, and map it to a response at `point`."""
        residuals = interpolate_residuals(lower, upper, rng.random(lower.shape))
        residuals = residuals.clip(-_MAX_RESAMPLED_RESIDUAL, _MAX_RESAMPLED_RESIDUAL)
        return self.compute_quantiles(residuals, point)

    def compute_information(self, point: Sequence[Array]) -> Array:
        """Return each row's Fisher information for its linear predictor.

        Without `fisher`, the expected squared score is computed by Gauss-Hermite quadrature.
        """
        if self.fisher is not None:
            return np.broadcast_to(self.fisher(*point)[0], point[0].shape)
        information = np.zeros(point[0].shape)
        for node, weight in zip(*np.polynomial.hermite_e.hermegauss(_HERMITE_NODE_COUNT)):
            y = self.compute_quantiles(np.full(information.shape, node), point)
            information += (
                weight / np.sqrt(2 * np.pi) * self.compute_logp_and_scores(y, point)[1] ** 2
            )
        return information

    def compute_mean(self, point: Sequence[Array]) -> Array:
        """Return the expected response, or the median if the distribution defines no mean."""
        if self.mean is not None:
            with np.errstate(all="ignore"):
                return self.mean(*point)
        if self.kernels.mean is None:
            return self.compute_quantiles(np.zeros(point[0].shape), point)
        with np.errstate(all="ignore"):
            return self.kernels.mean(*point)[0]

    def compute_named_parameters(self, point: Sequence[Array]) -> dict[str, Array]:
        """Return the free parameters under PyMC's names."""
        return dict(zip(self.parameter_names, self.kernels.named_parameters(*point)))

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        """PyMC's names of the free parameters."""
        return tuple(
            key for key in self.parameters(*self.kernels.symbols[1:]) if key != self.known_parameter
        )

    def draw_responses(self, point: Sequence[Array], rng: np.random.Generator) -> Array:
        """Return one random response for each entry of the predictor."""
        if self.exact_quantile is not None:
            return self.compute_quantiles(np.asarray(rng.standard_normal(point[0].shape)), point)
        return self.kernels.draw(rng, *point)[0].astype(np.float64)

    @cached_property
    def kernels(self) -> FamilyKernels:
        """The array functions of this family's graphs."""
        return FamilyKernels(self)


_BUILTIN_REGISTRY: dict[tuple[str, str | None], Family] = {}


def _get_builtin_family(name: str, known_parameter: str | None) -> Family:
    return _BUILTIN_REGISTRY[name, known_parameter]


def get_fields(family: Family) -> dict[str, Any]:
    """Return the keywords that construct a copy of `family`, or a subclass with its behavior."""
    return {field.name: getattr(family, field.name) for field in fields(Family)}
