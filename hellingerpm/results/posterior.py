"""The posterior driver: one path from any model type's `Posterior` to a tree of draws."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.inference.nuts import DIRECT_SAMPLER_KEYWORDS
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import check_positive, check_probability
from hellingerpm.results.trees import check_mixing, expand_frequencies, make_tree

# The largest `log_likelihood` group that is added by default: 320 MB, or 10,000 observations at
# 4,000 draws.
_MAX_DEFAULT_LOG_LIKELIHOOD_VALUES = 40_000_000
# nutpie's names of the sampler statistics that have a name in ArviZ's schema.
_STATISTIC_NAMES = {
    "logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "depth": "tree_depth",
    "maxdepth_reached": "reached_max_treedepth",
}


class Posterior(ABC):
    """What a model type supplies to `sample_posterior`.

    Attributes
    ----------
    solution
        The point estimate at the posterior's center.
    likelihood
        "hellinger", "standard" or "student_t".
    is_calibrated
        Whether the likelihood has a curvature adjustment.
    """

    solution: Solution
    likelihood: str
    is_calibrated: bool

    @property
    @abstractmethod
    def log_likelihood_fraction(self) -> float:
        """The fraction of the rows' total weight that enters by the ordinary log-likelihood."""

    @abstractmethod
    def to_pymc(self) -> pm.Model:
        """Return a new PyMC model of this posterior."""

    @abstractmethod
    def sample_directly(self, **options: Any) -> tuple[xr.Dataset, xr.Dataset] | None:
        """Return the groups `posterior` and `sample_stats`, or None if `pymc.sample` is required.

        `options` are among `DIRECT_SAMPLER_KEYWORDS`; see `sample_whitened`.
        """

    @abstractmethod
    def get_tuning(self) -> dict[str, Any]:
        """Return the default `tune` of `pymc.sample`, and optionally `target_accept`."""

    @abstractmethod
    def compute_log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the ordinary log density of each observed value at each draw."""

    @abstractmethod
    def compute_row_terms(self, draws: xr.Dataset) -> Array:
        """Return each row's term of the sampled log pseudo-likelihood, for one observation.

        The shape is (chains * draws, rows).
        """

    def select_variables(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the reported variables among those that `pymc.sample` returns."""
        return draws


def require_posterior(solution: Solution, converged: bool, exact_fit_note: str = "") -> None:
    """Raise a ValueError if `solution` cannot be the center of a posterior."""
    if degeneracy := solution.describe_degeneracy():
        raise ValueError(f"There is no posterior to sample. {degeneracy}")
    if solution.exact_fit:
        raise ValueError(
            "There is no posterior to sample: this is an exact fit, whose scale is zero. "
            f"{exact_fit_note}".strip()
        )
    if not converged:
        raise ValueError("There is no posterior to sample: the point estimate did not converge.")


def requires_calibration(solution: Solution, likelihood: str) -> bool:
    """Return whether ``calibrate=True`` applies: a likelihood needs dependent or sampled rows."""
    has_design = solution.dependence.is_specified or solution.sampling_weights is not None
    return likelihood == "hellinger" or has_design


def read_sampler_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate keywords of `pymc.sample`. Drop a `tune` or `target_accept` that is None."""
    options = {
        name: value
        for name, value in options.items()
        if value is not None or name not in ("tune", "target_accept")
    }
    for name in ("draws", "chains"):
        check_positive(name, options[name], integer=True)
    tune = options.get("tune", 0)
    if not isinstance(tune, Integral) or int(tune) < 0:
        raise ValueError(f"tune must be a non-negative integer or None; got {tune!r}.")
    # `pymc.sample` also takes target_accept inside these two dicts.
    for settings in (options, options.get("nuts"), options.get("nuts_sampler_kwargs")):
        if settings and "target_accept" in settings:
            check_probability("target_accept", settings["target_accept"])
    if not options.get("return_inferencedata", True):
        raise ValueError("return_inferencedata=False does not apply: the result is a DataTree.")
    return options | {"random_seed": make_generator(options["random_seed"])}


def sample_posterior(
    posterior: Posterior,
    data_groups: Mapping[str, xr.Dataset],
    frequencies: Array | None,
    **options: Any,
) -> xr.DataTree:
    """Draw from `posterior`, and warn if a convergence diagnostic fails.

    `data_groups` are added to the tree. `options` are from `read_sampler_options`.
    """
    idata_kwargs = dict(options.pop("idata_kwargs", None) or {})
    observation_count = posterior.solution.counts.size if frequencies is None else frequencies.sum()
    log_likelihood = _resolve_log_likelihood(
        idata_kwargs.pop("log_likelihood", None),
        posterior.likelihood,
        int(observation_count) * options["draws"] * options["chains"],
    )
    if idata_kwargs:
        options["idata_kwargs"] = idata_kwargs

    groups = _run_sampler(posterior, options) | dict(data_groups)
    if log_likelihood:
        pointwise = posterior.compute_log_likelihood(groups["posterior"])
        if isinstance(log_likelihood, Collection):
            pointwise = pointwise[list(log_likelihood)]
        groups["log_likelihood"] = expand_frequencies(pointwise, frequencies)
    tree = make_tree(
        groups,
        method="posterior",
        likelihood=posterior.likelihood,
        calibrated=int(posterior.is_calibrated),
        log_likelihood_fraction=posterior.log_likelihood_fraction,
    )
    if options["progressbar"] and "robustness" in groups:
        _print_rejected_count(groups["robustness"]["outlier"].values)
    check_mixing(tree)
    return tree


def _resolve_log_likelihood(requested: Any, likelihood: str, value_count: int) -> Any:
    """Return whether to compute the pointwise log-likelihood, or the names of its variables."""
    if requested is None:
        return likelihood != "hellinger" and value_count <= _MAX_DEFAULT_LOG_LIKELIHOOD_VALUES
    if requested and value_count > 3 * MAX_VALUES:
        raise ValueError(
            f"log_likelihood would have {value_count:,} values, over the limit of "
            f"{3 * MAX_VALUES:,}. Use fewer draws."
        )
    return requested


def _run_sampler(posterior: Posterior, options: dict[str, Any]) -> dict[str, xr.Dataset]:
    """Return the sampler's groups, with `posterior` first and ArviZ's names in `sample_stats`."""
    if options.keys() <= DIRECT_SAMPLER_KEYWORDS and (
        result := posterior.sample_directly(**options)
    ):
        groups = dict(zip(("posterior", "sample_stats"), result))
    else:
        tree = pm.sample(model=posterior.to_pymc(), **posterior.get_tuning() | options)
        groups = {name: tree[name].to_dataset() for name in ("posterior", *tree.children)}
        groups["posterior"] = posterior.select_variables(groups["posterior"])
    for name in groups.keys() & {"sample_stats", "warmup_sample_stats"}:
        groups[name] = groups[name].rename(
            {old: new for old, new in _STATISTIC_NAMES.items() if old in groups[name]}
        )
    return groups


def _print_rejected_count(is_outlier: Array) -> None:
    print(
        f"hellingerpm: rejected {np.count_nonzero(is_outlier):,} of {is_outlier.size:,} rows; "
        'see the "robustness" group.',
        file=sys.stderr,
    )
