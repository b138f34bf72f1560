"""The Hellinger affinity and distance, and the Fisher-Rao distance between normals."""

from typing import Any, cast

import numpy as np
import pymc as pm
from scipy import stats

from hellingerpm.data.rows import read_sample_data
from hellingerpm.estimation.affinity import evaluate_affinity, evaluate_marginal
from hellingerpm.estimation.kde import MAX_BANDWIDTH, compute_default_bandwidth
from hellingerpm.estimation.marginal_density import (
    MIN_BANDWIDTH,
    build_marginal_grid,
    requires_smoothing,
)
from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.families.family import Family
from hellingerpm.measures.distributions import (
    DistributionAdapter,
    build_shared_quadrature,
    is_distribution,
)
from hellingerpm.measures.parametric import get_pymc_class, read_pymc_parameters
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.results.fit import Fit

_FROZEN_MVNORMAL = type(stats.multivariate_normal())


def affinity(
    first: Any,
    second: Any,
    *,
    bandwidth: float | None = None,
    kernel: str = "gaussian",
    smooth_model: bool = True,
) -> float:
    """Return the Hellinger affinity, the integral of ``sqrt(f * g)``.

    Parameters
    ----------
    first, second : distribution or vector
        Two distributions, or a distribution and a sample. A distribution is univariate, such as
        ``pm.Gamma.dist(2, 1)`` or ``scipy.stats.poisson(3)``; two multivariate normals also work.
    bandwidth : float, optional
        Of a sample's kernel, in normal scores: for a normal distribution, in standard deviations.
        By default as in `Model.fit`, which keeps the raw frequencies of small counts.
    kernel : {"gaussian", "epanechnikov"}
    smooth_model : bool, default True
        Whether the distribution is smoothed with the same kernel as the sample.

    Returns
    -------
    float
        From 0, if they have no mass in common, to 1. A discrete and a continuous one give 0.

    Examples
    --------
    >>> round(affinity(scipy.stats.norm(0, 1), pm.Normal.dist(2, 1)), 4)
    0.6065
    """
    options = HellingerOptions(bandwidth=bandwidth, kernel=kernel, smooth_model=smooth_model)
    if not is_distribution(second):
        return _compute_sample_affinity(DistributionAdapter(first, "first"), second, options)
    if not is_distribution(first):
        return _compute_sample_affinity(DistributionAdapter(second, "second"), first, options)
    if options != HellingerOptions():
        raise ValueError("bandwidth, kernel and smooth_model apply only to a sample.")
    normals = [_as_multivariate_normal(first), _as_multivariate_normal(second)]
    if all(normals):
        return _compute_multivariate_normal_affinity(*normals)
    f, g = DistributionAdapter(first, "first"), DistributionAdapter(second, "second")
    if f.discrete != g.discrete:
        return 0.0
    quadrature = build_shared_quadrature([f, g])
    f_mass, g_mass = f.compute_probabilities(*quadrature), g.compute_probabilities(*quadrature)
    with np.errstate(divide="ignore"):
        return _sum_affinity_terms(np.sqrt(g_mass / g_mass.sum()), np.log(f_mass / f_mass.sum()))


def hellinger_distance(first: Any, second: Any, **options: Any) -> float:
    """Return the Hellinger distance, the L2 distance between the roots of two densities.

    Parameters
    ----------
    first, second, **options
        As for `affinity`.

    Returns
    -------
    float
        ``sqrt(2 - 2 * affinity)``, from 0 to the root of 2. Some authors divide by that root.
    """
    return float(convert_affinity_to_distance(affinity(first, second, **options)))


def convert_affinity_to_distance(affinities: Array | float) -> Array:
    """Return the Hellinger distances ``sqrt(2 - 2 * affinities)``."""
    return np.sqrt(np.maximum(2 - 2 * affinities, 0.0))


def fisher_rao_distance(first: Any, second: Any) -> float:
    """Return the length of the shortest path between two normals, in the Fisher metric.

    Parameters
    ----------
    first, second : normal distribution or (mu, sigma)
        Univariate, from PyMC or SciPy; or the fit of a normal sample.

    Returns
    -------
    float
        For close distributions, about twice the Hellinger distance.
    """
    mu, sigma = np.transpose(
        [_read_normal_parameters(first, "first"), _read_normal_parameters(second, "second")]
    )
    # The equivalent arccosh form suffers catastrophic cancellation for close distributions.
    chord = np.hypot(np.ptp(mu) / np.sqrt(2), np.ptp(sigma)) / (2 * np.sqrt(sigma).prod())
    return float(np.sqrt(8) * np.arcsinh(chord))


def _sum_affinity_terms(coefficient: Array, logp: Array) -> float:
    terms = evaluate_affinity(as_kernel_input(coefficient[None]), as_kernel_input(logp[None]))[0]
    return min(float(terms.sum()), 1.0)


def _compute_sample_affinity(
    distribution: DistributionAdapter, sample: Any, options: HellingerOptions
) -> float:
    y = as_kernel_input(read_sample_data(sample, {}).y[None])
    family, point, bandwidth = cast(Family, distribution), (), options.bandwidth
    if bandwidth is None and requires_smoothing(family, point, y.size):
        bandwidth = max(compute_default_bandwidth(y.size), 0.2 if options.smooth_model else 0.05)
    if bandwidth is not None and not MIN_BANDWIDTH <= bandwidth <= MAX_BANDWIDTH:
        raise ValueError(
            f"bandwidth must be between {MIN_BANDWIDTH} and {MAX_BANDWIDTH} normal "
            f"scores; got {bandwidth}."
        )
    grid = build_marginal_grid(family, point, bandwidth, options.kernel, options.smooth_model)
    in_support = as_kernel_input(distribution.compute_logp(y) > -np.inf)
    coefficient = grid.compute_coefficients(
        grid.compute_histogram(grid.compute_positions(y), in_support), y.size
    )
    log_mass = distribution.compute_logp(grid.nodes[None]) + grid.log_width
    return min(float(evaluate_marginal(coefficient, log_mass, grid.model_smoother)[0][0]), 1.0)


def _as_multivariate_normal(source: Any) -> Any:
    if get_pymc_class(source) is pm.MvNormal and source.ndim == 1:
        mean, cov = (
            value.eval(mode="FAST_COMPILE") for value in source.owner.op.dist_params(source.owner)
        )
        return stats.multivariate_normal(mean, cov)
    return source if isinstance(source, _FROZEN_MVNORMAL) else None


def _compute_multivariate_normal_affinity(f: Any, g: Any) -> float:
    if f.dim != g.dim:
        raise ValueError(f"first has {f.dim} dimensions, but second has {g.dim}.")
    # The integrand is itself a Gaussian, so one node at its mode is exact.
    precision_weight = np.linalg.solve(f.cov + g.cov, f.cov).T
    node = f.mean + precision_weight @ (g.mean - f.mean)
    log_weight = np.linalg.slogdet(4 * np.pi * precision_weight @ g.cov)[1] / 2
    return _sum_affinity_terms(
        np.exp([(g.logpdf(node) + log_weight) / 2]), np.r_[f.logpdf(node) + log_weight]
    )


def _read_normal_parameters(source: Any, name: str) -> tuple[float, float]:
    values: Any = None
    if get_pymc_class(source) is pm.Normal:
        values = list(read_pymc_parameters(source)[1].values())
    elif isinstance(source, stats.Normal):
        values = source.mu, source.sigma
    elif getattr(getattr(source, "dist", None), "name", None) == "norm":
        values = source.mean(), source.std()
    elif isinstance(source, Fit) and set(source.params) == {"mu", "sigma"}:
        source.require_converged()
        if source.specification.describe().get("Family") == "normal":
            values = source.solution.values
    elif isinstance(source, tuple | list | np.ndarray):
        values = source
    if values is None or np.shape(values) != (2,):
        raise TypeError(f"{name} must be a univariate normal or (mu, sigma); got {source!r}.")
    mu, sigma = map(float, values)
    if not (np.isfinite(mu) and 0 < sigma < np.inf):
        raise ValueError(f"{name} needs a finite mu and a positive sigma; got {mu} and {sigma}.")
    return mu, sigma
