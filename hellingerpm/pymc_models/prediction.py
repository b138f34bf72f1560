"""Predictions of a PyMC model, from a fit or from draws."""

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import stdtrit

from hellingerpm.families.links import LINKS
from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.internals.pymc_api import get_default_transform
from hellingerpm.numerics.compilation import Array
from hellingerpm.pymc_models.fitting.factorization import to_dense
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.graph.observed import ObservedVariable
from hellingerpm.pymc_models.labels import read_draws
from hellingerpm.pymc_models.prediction_data import PredictionVariables
from hellingerpm.results.layout import CI_BOUND

# With more coordinates, a mean's standard error comes from this many Rademacher projections.
# Its relative error is then 1 / sqrt(2 * 500), or 3%.
_MAX_DIRECTION_COUNT = 500


def predict_fit(solution: ModelSolution, targets: PredictionVariables, prob: float) -> xr.Dataset:
    """Return the mean, its delta-method confidence interval, and the prediction interval."""
    theta, factor, count = solution.theta, solution.covariance_factor, _MAX_DIRECTION_COUNT
    if factor.shape[1] > count:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (factor.shape[1], count))
        factor = factor @ signs / count**0.5
    mean, variance = targets.compute_mean(theta)[0], 0.0
    for step in 1e-2 * to_dense(factor).T:
        variance += (np.subtract(*targets.compute_mean(theta + [step, -step])) / 2e-2) ** 2
    errors = np.sqrt(variance) * (1.0 if solution.converged else np.nan)
    degrees_of_freedom = np.median(solution.compute_degrees_of_freedom())
    quantiles = np.array([[-1.0], [1.0]]) * stdtrit(degrees_of_freedom, (1 + prob) / 2)
    stops = np.cumsum([variable.data.size for variable in targets.observed])[:-1]
    parts = zip(targets.observed, np.split(mean, stops), np.split(errors, stops))
    with np.errstate(all="ignore"):
        intervals = [_compute_intervals(*part, theta, quantiles) for part in parts]
    mean_interval, response_interval = np.concatenate(intervals, axis=2)
    predictions = xr.Dataset(
        {
            "mean": ("obs", mean),
            "mean_interval": (("obs", "ci_bound"), mean_interval.T),
            "response_interval": (("obs", "ci_bound"), response_interval.T),
        },
        {"obs": targets.labels, **CI_BOUND},
        {"prob": prob},
    )
    return targets.mask_incomplete_rows(predictions)


def _compute_intervals(
    variable: ObservedVariable, mean: Array, errors: Array, theta: Array, t_quantiles: Array
) -> Array:
    """Return the intervals of the mean and of a response, of shape (2, 2, rows)."""
    if variable.is_discrete:
        link = LINKS["logit" if isinstance(variable.op, pm.Bernoulli) else "log"]
    else:
        transform = getattr(get_default_transform(variable.row_variable), "name", "")
        link = LINKS[{"log": "log", "logodds": "logit"}.get(transform, "identity")]
    mean_interval = link.inverse(link.forward(mean) + t_quantiles * errors * link.slope(mean))

    # The mean's variance is added to the response's, on the scale of quantile residuals.
    rows = np.arange(mean.size)
    central = variable.compute_quantiles(theta, np.array([[-2.0], [2.0]]), rows)[0]
    noise_sd = np.diff(central, axis=0) / 4
    residuals = t_quantiles * np.hypot(1, np.where(noise_sd > 0, errors / noise_sd, 0.0))
    if isinstance(variable.op, pm.Normal):
        interval = mean + residuals * noise_sd
    else:
        interval = variable.compute_quantiles(theta, np.nan_to_num(residuals).clip(-7, 7), rows)[0]
    interval = np.where(np.isnan(errors), np.nan, interval)
    return np.stack([np.where(errors == 0, mean, mean_interval), interval])


def predict_draws(
    parsed: ParsedModel,
    draws: xr.Dataset,
    targets: PredictionVariables,
    kind: str,
    rng: np.random.Generator,
) -> xr.DataArray:
    """Return the "mean" or a random "response" for each draw."""
    batch_shape = (draws.sizes["chain"], draws.sizes["draw"])
    draw_count, row_count = batch_shape[0] * batch_shape[1], len(targets.labels)
    if draw_count * row_count > 3 * MAX_VALUES:
        raise ValueError(
            f"{draw_count:,} draws for {row_count:,} rows exceed the limit of "
            f"{3 * MAX_VALUES:,} predictions. Thin the draws, or pass fewer rows."
        )
    theta = read_draws(parsed, draws)
    if kind == "mean":
        predictions = targets.compute_mean(theta)
    else:
        predictions = np.hstack([v.draw_responses(theta, rng) for v in targets.observed])
    coords = {"chain": draws["chain"], "draw": draws["draw"], "obs": targets.labels}
    labeled = xr.DataArray(predictions.reshape(*batch_shape, -1), coords, tuple(coords), name=kind)
    return targets.mask_incomplete_rows(labeled)
