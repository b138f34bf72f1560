"""The fits of many data sets: in stacks where possible, and otherwise one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from tqdm import tqdm

from hellingerpm.batch.result import BatchFit
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.interrupts import record_interrupts
from hellingerpm.numerics.validation import warn_user
from hellingerpm.regression.stacked.fit import Estimates, fit_stack, is_stackable
from hellingerpm.results.fit import ConvergenceWarning
from hellingerpm.results.layout import ParameterLayout, Variable

# The rows times columns of one stack, which bounds its memory and the delay of an interrupt.
_STACK_VALUE_COUNT = 100_000


@dataclass(frozen=True, eq=False)
class Batch:
    """Data sets that consist of rows of one design.

    Attributes
    ----------
    labels
        The name of each data set.
    y
        The responses of all rows, of shape (1, rows), or (data sets, rows).
    rows
        Each data set's row indices.
    build_model
        Returns the model of the data set at an index, which must keep all its rows.
    is_plain
        Whether those models are normal regressions on the rows of `X`, with no other input.
    """

    labels: pd.Index
    terms: list[str]
    X: Array
    y: Array
    rows: Sequence[Array]
    build_model: Callable[[int], Model]
    is_plain: bool

    @cached_property
    def response_indices(self) -> Array:
        """The row of `y` that each data set uses."""
        return np.arange(len(self.rows)) % len(self.y)


def fit_batch(
    batch: Batch, label_weights: Callable[[Array], xr.DataArray], progressbar: bool
) -> BatchFit:
    """Fit each data set. `label_weights` labels an array with the shape of ``batch.y``."""
    collector = _Collector(batch)
    with (
        record_interrupts(),
        tqdm(
            desc="fits", total=len(batch.rows), leave=False, delay=1.0, disable=not progressbar
        ) as progress_bar,
    ):
        for indices in _split_into_stacks(batch) if batch.is_plain else ():
            progress_bar.update(collector.fit_stacked(indices))
        errors: dict[int, Exception] = {}
        for index in np.flatnonzero(~collector.is_fitted).tolist():
            try:
                collector.fit_single(index)
            except (ValueError, ArithmeticError) as error:
                # The traceback would keep the model's arrays alive.
                errors[index] = error.with_traceback(None)
            progress_bar.update()
    if collector.layout is None:
        index, first_error = next(iter(errors.items()))
        first_error.add_note(f"All fits failed. This is the error of {batch.labels[index]!s}.")
        raise first_error
    if batch.labels.name in {
        *collector.layout.slices,
        *collector.layout.coords,
        "obs",
        "parameter",
    }:
        raise ValueError(f"by={batch.labels.name!r} is also a name in the results. Rename it.")
    if errors:
        warn_user(
            f"{len(errors):,} of {len(batch.rows):,} fits failed, and their results are NaN. "
            "The attribute `failure` has the causes.",
            ConvergenceWarning,
        )
    causes = np.array([str(errors.get(k, "")) for k in range(len(batch.rows))], dtype="O")
    failure = xr.DataArray(causes, [batch.labels], name="failure")
    return BatchFit(collector.layout, failure, label_weights(collector.weights), *collector.table)


def _split_into_stacks(batch: Batch) -> list[Array]:
    row_counts, stacks = np.array([rows.size for rows in batch.rows]), []
    for row_count in np.unique(row_counts):
        if is_stackable(row_count, len(batch.terms)):
            indices = np.flatnonzero(row_counts == row_count)
            value_count = indices.size * row_count * len(batch.terms)
            stacks += np.array_split(indices, 1 + value_count // _STACK_VALUE_COUNT)
    return stacks


class _Collector:
    """Runs fits and stores their results, in the layout of the first one that succeeds."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.is_fitted = batch, np.zeros(len(batch.rows), dtype=bool)
        self.layout: ParameterLayout | None = None
        self.weights = np.full(batch.y.shape, np.nan)

    def fit_stacked(self, indices: Array) -> int:
        """Fit data sets with equal row counts as one stack, and return how many that completed."""
        batch = self.batch
        rows = np.array([batch.rows[index] for index in indices])
        X, y = batch.X[rows], batch.y[batch.response_indices[indices, None], rows]
        finite = np.flatnonzero(np.isfinite(X).all(axis=(1, 2)) & np.isfinite(y).all(axis=1))
        for own, estimates in fit_stack(X[finite], y[finite]) if finite.size else ():
            variables = Variable("coef", ("term",)), Variable("sigma", (), "log")
            self._initialize_layout(ParameterLayout(variables))
            self._store(indices[finite[own]], rows[finite[own]], slice(None), estimates)
        return int(self.is_fitted[indices].sum())

    def fit_single(self, index: int) -> None:
        """Fit one data set as `Model.fit` does, or raise the cause of its failure."""
        specification = self.batch.build_model(index).specification
        solution = specification.solve("hellinger")
        if not solution.converged:
            cause = f"The fit did not converge in {solution.n_iter} steps."
            raise ValueError(" ".join([cause, *solution.list_notes()]))
        variances = solution.compute_variances()
        estimates = Estimates(
            solution.values,
            np.sqrt(solution.default_draws.var(axis=0, ddof=1) if variances is None else variances),
            np.broadcast_to(solution.compute_degrees_of_freedom(), solution.values.shape),
            solution.compute_weights(),
        )
        self._initialize_layout(specification.layout)
        labels = specification.layout.labels
        if unknown := [label for label in labels if label not in self.label_indices]:
            raise ValueError(f"The parameter {unknown[0]} is not a parameter of the other fits.")
        entries = np.array([self.label_indices[label] for label in labels])
        self._store(np.array(index), self.batch.rows[index], entries, estimates)

    def _initialize_layout(self, layout: ParameterLayout) -> None:
        if self.layout is None:
            self.layout = replace(layout, coords={**layout.coords, "term": self.batch.terms})
            self.label_indices = {label: index for index, label in enumerate(self.layout.labels)}
            self.table = np.full((3, len(self.batch.rows), len(self.label_indices)), np.nan)

    def _store(
        self, indices: Array, rows: Array, entries: Array | slice, estimates: Estimates
    ) -> None:
        self.is_fitted[indices] = True
        self.table[:, indices, entries] = estimates[:3]
        self.weights[self.batch.response_indices[indices][..., None], rows] = estimates.weights
