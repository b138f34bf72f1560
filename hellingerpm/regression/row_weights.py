"""The weights and the dispersion formula of a regression or a sample."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hellingerpm.data.dispersion import DispersionData, standardize_dispersion_design
from hellingerpm.data.predictors import Predictors
from hellingerpm.data.rows import ModelData
from hellingerpm.data.tables import require_rows
from hellingerpm.families.family import Family
from hellingerpm.numerics.compilation import Array
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.starts.likelihood import compute_dispersion_exponent

# A fit passes through as many rows as it has parameters, and is exact if they hold half of the
# weight that remains after one unit for each. They may hold at most this fraction of it.
_MAX_INTERPOLATED_FRACTION = 0.25
# Where a family's dispersion can be infinite, these soft bounds hold each working slope of its log.
# They are half the width of the negative binomial's own bounds.
_DISPERSION_SLOPE_BOUNDS = (-12.0, 12.0)


def check_row_weights(family: Family, rows: ModelData) -> None:
    """Raise a ValueError if the weights or the dispersion formula do not suit the model."""
    values = rows.row_values
    for name in values.keys() & {"precision_weights", "sampling_weights"}:
        _require_positive(name, values[name], rows.labels)
    for name, other in (("sampling_weights", "freq_weights"), ("precision_weights", "sigma")):
        if name in values and other in values:
            raise ValueError(f"{name} cannot be combined with {other}. Give one or the other.")
    if "precision_weights" in values and not compute_dispersion_exponent(family):
        raise ValueError(
            f"precision_weights do not apply to family={family.name!r}, which has no dispersion "
            "that is proportional to the variance. For an exposure use offset=, for counted "
            "trials use trials=, and for a survey use sampling_weights=."
        )
    if rows.dispersion is not None and not (family.has_dispersion and family.has_linear_predictor):
        subject = "a model with known sigma" if "sigma" in values else f"family={family.name!r}"
        raise ValueError(
            f"dispersion_formula does not apply to {subject}, which has no dispersion to estimate."
        )


class DispersionSources(NamedTuple):
    """What gives the dispersion of any row: the formula's terms, and the unit of precision.

    Attributes
    ----------
    reference_precision
        The geometric mean of the fitted rows' precision weights. The reported dispersion is that of
        a row with this weight.
    """

    predictors: Predictors | None = None
    reference_precision: float = 1.0
    formula: str | None = None

    def build_columns(self, problem: RegressionProblem, data: Any) -> Array | None:
        """Return the dispersion's working design for new data, if it has one."""
        if self.predictors is None or problem.dispersion is None:
            return None
        return problem.dispersion.basis.T @ self.predictors.build_design(data)[0].T

    def compute_offset(
        self, family: Family, precision_weights: Array | None, labels: pd.Index
    ) -> Array | None:
        """Return the effect of the precision weights, if any, on the log dispersion parameter."""
        if precision_weights is None:
            return None
        _require_positive("precision_weights", precision_weights, labels)
        log_noise = -np.log(precision_weights / self.reference_precision) / 2
        return compute_dispersion_exponent(family) * log_noise

    def compute_precision_weights(self, family: Family, offset: Array) -> Array:
        """Invert `compute_offset`."""
        return self.reference_precision * np.exp(-2 * offset / compute_dispersion_exponent(family))


def read_dispersion_sources(rows: ModelData) -> DispersionSources:
    """Return the sources of the dispersion of new rows."""
    log_weights = np.log(rows.row_values.get("precision_weights", np.ones(1)))
    counts = rows.row_values.get("freq_weights") if log_weights.size > 1 else None
    return DispersionSources(
        rows.dispersion and rows.dispersion.predictors,
        float(np.exp(np.average(log_weights, weights=counts))),
        rows.dispersion.formula if rows.dispersion else None,
    )


def apply_row_weights(
    problem: RegressionProblem, rows: ModelData, sources: DispersionSources
) -> RegressionProblem:
    """Return the problem with the weights and the dispersion formula of `rows`."""
    if (sampling := rows.row_values.get("sampling_weights")) is not None:
        sampling = sampling / sampling.max()
        problem = replace(problem, counts=sampling / sampling.mean(), has_sampling_weights=True)
    if rows.dispersion is not None:
        problem = _apply_dispersion_formula(problem, rows.dispersion)
    precision_weights = rows.row_values.get("precision_weights")
    offset = sources.compute_offset(problem.family, precision_weights, rows.labels)
    if offset is None or not np.ptp(offset):
        return problem
    if problem.family.location_scale:
        return problem.scale_rows(np.exp(offset))
    return replace(problem, dispersion_offset=offset)


def describe_row_weights(problem: RegressionProblem, rows: ModelData) -> dict[str, str]:
    """Return the header fields for the weights and the dispersion formula."""
    fields, kinds = {}, ["precision"] * ("precision_weights" in rows.row_values)
    if problem.has_sampling_weights:
        kinds.append(f"sampling (effective rows: {problem.y.size / problem.design_effect:,.0f})")
    if kinds:
        fields["Weights"] = ", ".join(kinds)
    if rows.dispersion is not None:
        fields["Dispersion"] = (
            f"log({problem.family.nuisance[0]}) {rows.dispersion.formula.strip()}"
        )
    return fields


def _apply_dispersion_formula(
    problem: RegressionProblem, data: DispersionData
) -> RegressionProblem:
    if data.is_constant:
        return replace(problem, has_constant_dispersion=True)
    design = standardize_dispersion_design(data)
    bounds = problem.family.nuisance_bounds
    slope_bounds = (_DISPERSION_SLOPE_BOUNDS,) * (len(design.columns) - 1)
    return replace(
        problem,
        dispersion=design,
        dispersion_terms=tuple(data.predictors.terms),
        nuisance_bounds=bounds and (bounds[0], *slope_bounds, *bounds[1:]),
    )


def _require_positive(name: str, weights: Array, labels: pd.Index) -> None:
    require_rows(~(weights <= 0), labels, f"{name} must be positive, but are not")


def trim_sampling_weights(problem: RegressionProblem) -> RegressionProblem:
    """Cap the sampling weights at ``1 + (n - k) / 4k`` times their mean, for k parameters.

    Without the cap, a robust fit could take a few heavy rows for the majority of the data.
    """
    if not problem.has_sampling_weights:
        return problem
    row_count = problem.y.size
    cap = 1 + _MAX_INTERPOLATED_FRACTION * (row_count / problem.parameter_count - 1)
    if problem.counts.max() <= cap:
        return problem
    # The factor that restores a mean of 1 if all but the smallest 1, 2, ... weights are capped.
    # Capping the wrong number of them overstates the total, so the largest factor is the solution.
    factors = (row_count - cap * np.arange(row_count)[::-1]) / np.sort(problem.counts).cumsum()
    return replace(problem, counts=np.minimum(factors.max() * problem.counts, cap))
