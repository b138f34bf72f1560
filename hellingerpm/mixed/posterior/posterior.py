"""The posterior of a mixed model: as a PyMC model, and as draws."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.inference.nuts import sample_nuts
from hellingerpm.inference.response_distribution import ResponseDistribution
from hellingerpm.inference.solution import Solution
from hellingerpm.mixed.groupings import Grouping
from hellingerpm.mixed.parameters import get_effect_basis, to_reported
from hellingerpm.mixed.posterior.collapsed import sample_collapsed
from hellingerpm.mixed.posterior.joint_density import JointDensity, ParameterCoordinates
from hellingerpm.mixed.posterior.pymc_model import (
    Priors,
    build_mixed_model,
    select_fixed_priors,
    select_sd_priors,
)
from hellingerpm.mixed.posterior.target import MixedTarget
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.posterior.user_priors import format_prior
from hellingerpm.results.layout import ParameterLayout, Variable
from hellingerpm.results.posterior import Posterior
from hellingerpm.results.trees import (
    assign_storable_labels,
    label_row_draws,
    make_draws_dataset,
)

# With fewer rows, threads wait longer for the GIL than they save.
_MIN_PARALLEL_ROWS = 4000
_NUTS_SETTINGS: dict[str, Any] = {"tune": 300, "target_accept": 0.85}
_PYMC_SETTINGS = {"tune": 700, "target_accept": 0.95}


def add_effect_variables(layout: ParameterLayout, groupings: Sequence[Grouping]) -> ParameterLayout:
    """Return the layout of a posterior: the parameters, then each grouping's effects."""
    effects = (Variable(own.effect_name, tuple(own.coords)) for own in groupings)
    coords = {dim: labels for own in groupings for dim, labels in own.coords.items()}
    return replace(
        layout, variables=(*layout.variables, *effects), coords={**layout.coords, **coords}
    )


@dataclass(eq=False)
class MixedPosterior(Posterior):
    """A target with the names, priors and data that users see."""

    target: MixedTarget
    solution: Solution
    likelihood: str
    layout: ParameterLayout
    groupings: Sequence[Grouping]
    priors: Priors
    observed: xr.Dataset
    build_distribution: Callable[[xr.Dataset], ResponseDistribution]
    is_calibrated: bool = False

    def to_pymc(self) -> pm.Model:
        """Return the PyMC model."""
        return build_mixed_model(
            self.target, self.layout, self.groupings, self.priors, self.observed
        )

    def describe_priors(self) -> dict[str, str]:
        """Return each parameter's prior as text."""
        texts = list(map(format_prior, select_fixed_priors(self.target, self.layout, self.priors)))
        for index, grouping in enumerate(self.groupings):
            priors, basis = select_sd_priors(self.target, index, grouping, self.priors)
            own = get_effect_basis(self.target.problem, index)
            is_centered = (basis != own).sum(axis=1) > 0
            texts += [
                format_prior(prior) + " at centered predictors" * bool(centered)
                for prior, centered in zip(priors, is_centered)
            ]
        texts += [f"LKJ({self.target.lkj_concentration:g})"] * len(
            self.layout.coords.get("group_pair", ())
        )
        return dict(zip(self.layout.labels, texts))

    @property
    def log_likelihood_fraction(self) -> float:
        """Every row enters by its weighted log-likelihood."""
        return 1.0

    def get_tuning(self) -> dict[str, Any]:
        """Return the settings of `pymc.sample`."""
        return _PYMC_SETTINGS

    def select_variables(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the parameters and the effects."""
        return draws[list(add_effect_variables(self.layout, self.groupings).slices)]

    def compute_log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Return the log density of each response, given the effects of its groups."""
        (name,) = map(str, self.observed.data_vars)
        return label_row_draws(name, self._compute_logp(draws), draws, self.observed["obs"])

    def compute_row_terms(self, draws: xr.Dataset) -> Array:
        """Return the weighted log density of one observation of each row."""
        weights = self.target.likelihood.weighting.rows / self.target.problem.regression.counts
        return weights * np.where(weights > 0, self._compute_logp(draws), 0.0)

    def _compute_logp(self, draws: xr.Dataset) -> Array:
        distribution = self.build_distribution(draws)
        return distribution.compute_logp(distribution.y[None])[:, 0]

    def sample_directly(self, **options: Any) -> tuple[xr.Dataset, xr.Dataset] | None:
        """Draw without a PyMC model, unless the user gave priors."""
        count, effect_count = options["draws"] * options["chains"], self.target.problem.effect_count
        if count * effect_count > MAX_VALUES:
            raise ValueError(
                f"{count:,} draws of {effect_count:,} group effects exceed the limit of "
                f"{MAX_VALUES:,} values. Use fewer draws."
            )
        if self.priors:
            return None
        values, statistics = self._draw_values(**options)
        draws = make_draws_dataset(add_effect_variables(self.layout, self.groupings), values)
        return assign_storable_labels(draws), statistics

    def _draw_values(self, cores: int | None = None, **options: Any) -> tuple[Array, xr.Dataset]:
        """Return draws of the reported parameters and effects, and the sampler's statistics."""
        problem, parameters = self.target.problem, ParameterCoordinates(self.target)
        cores = cores or (
            os.cpu_count() or 1 if problem.regression.y.size >= _MIN_PARALLEL_ROWS else 1
        )
        result = None
        if problem.is_quadratic and not options.keys() & _NUTS_SETTINGS.keys():
            result = sample_collapsed(parameters, cores=cores, **options)
        if result is None:
            density = JointDensity(self.target, parameters)
            vectors, statistics = sample_nuts(
                density.compute_logp_and_gradient, density.dimension, cores=cores,
                **_NUTS_SETTINGS | options,
            )  # fmt: skip
            result = np.apply_along_axis(density.compute_draw, -1, vectors), statistics
        flat, size = result[0].reshape(-1, result[0].shape[-1]), self.target.likelihood.theta.size
        parts = [to_reported(problem, flat[:, :size])]
        for index, (factor, own) in enumerate(zip(problem.factors, problem.effect_slices)):
            effects = flat[:, size:][:, own].reshape(-1, factor.size)
            parts.append((effects @ get_effect_basis(problem, index).T).reshape(len(flat), -1))
        return np.hstack(parts).reshape(result[0].shape), result[1]
