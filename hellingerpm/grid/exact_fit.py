"""The redundancy of a design or a metered network, and an estimator's empirical exact-fit point."""

import warnings
from collections.abc import Callable, Iterator
from itertools import combinations
from math import comb
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hellingerpm.grid.design.redundancy_analysis import Redundancy, analyze_redundancy, as_design
from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.networks.pandapower_net import is_pandapower
from hellingerpm.grid.networks.tables import format_label_list
from hellingerpm.grid.specification import build_specification
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.validation import check_positive

_MAX_ROWS = 500
# The sigma passed to the estimator. Good readings are exact, and the smallest error is 1.
_SIGMA = 1e-3
_TRIALS_PER_SUBSET = 3


def redundancy(H: Any, meters: Any = None, *, model: str = "ac") -> Redundancy:
    """Analyze how many bad measurements a design can tolerate.

    The answers are exact for a small design. Where they would take more than a few seconds they
    are bounds, and the result's `exact` is false.

    Parameters
    ----------
    H : matrix, pandapower net or Network
        A dense or sparse Jacobian with a row for each meter; or a network, whose Jacobian is taken
        at the flat start.
    meters, model
        For a network, as in `estimate`.

    Returns
    -------
    Redundancy
        For a network, the states are labelled ``("va_degree", bus)`` and ``("vm_pu", bus)``, and
        row numbers are positions in the table of meters.
    """
    if not isinstance(H, Network) and not is_pandapower(H):
        if meters is not None:
            raise TypeError("meters applies to a network, not to a matrix H.")
        return analyze_redundancy(H, H.columns if isinstance(H, pd.DataFrame) else None)
    specification = build_specification(H, meters, model, "network")
    network, mapping = specification.network, specification.mapping
    equations, buses = mapping.equations, network.buses[network.get_first_bus_indices()]
    names = ["va_degree", "vm_pu"][: equations.states_per_node]
    labels = pd.MultiIndex.from_product([buses, names], names=["bus", "state"]).swaplevel()
    analysis = analyze_redundancy(
        specification.compute_flat_start_jacobian()[:, equations.free], labels[equations.free]
    )
    return analysis.renumber_rows(specification.meters.row_index[mapping.get_first_meter_indices()])


class ExactFit(NamedTuple):
    """An estimator's empirical exact-fit point, which is an upper bound on the true one.

    Attributes
    ----------
    point, outliers
        The largest fraction, and number, of bad rows at which it always returned the true state.
    broken_by
        The rows of the first trial that it failed; empty if it attains the design's maximum.
    exhaustive
        Whether every set of up to `outliers` rows was tried, or only a sample of them.
    """

    point: float
    outliers: int
    broken_by: tuple[int, ...]
    exhaustive: bool


def empirical_exact_fit(
    H: Any,
    method: str | Callable[[Array, Array], Any] = "hellinger",
    *,
    max_fits: int = 2000,
    random_seed: Seed = 0,
    **options: Any,
) -> ExactFit:
    """Find an estimator's exact-fit point by corrupting increasing subsets of exact readings.

    Each set of rows is given independent gross errors, and errors that conform to a false state.

    Parameters
    ----------
    H : matrix
        The design, of at most 500 rows.
    method : str or callable
        A method of `Model.fit`, or a function of ``(H, z)`` that returns the state.
    max_fits : int
        The approximate maximum number of fits.
    random_seed : int or numpy.random.Generator
        Seeds the errors, and the sample of sets.
    **options
        Those of the method.

    Returns
    -------
    ExactFit
    """
    check_positive("max_fits", max_fits, integer=True)
    if (sparse_design := as_design(H)).shape[0] > _MAX_ROWS:
        raise ValueError(f"H may have at most {_MAX_ROWS} rows; got {sparse_design.shape[0]:,}.")
    design, analysis = sparse_design.toarray(), analyze_redundancy(sparse_design)
    if not analysis.observable:
        raise ValueError(
            f"H does not determine the columns {format_label_list(analysis.unobservable)}."
        )
    rng, row_count, max_outliers = (
        np.random.default_rng(random_seed),
        len(design),
        analysis.surplus // 2,
    )
    max_subsets = max(max_fits // (_TRIALS_PER_SUBSET * max(max_outliers, 1)), 1)
    exhaustive = True
    for outlier_count in range(1, max_outliers + 1):
        complete = comb(row_count, outlier_count) <= max_subsets
        for bad in _generate_subsets(
            analysis, outlier_count, None if complete else max_subsets, rng
        ):
            for errors in _generate_errors(design, bad, rng):
                exact = design @ rng.normal(size=design.shape[1])
                fitted = design @ _run_estimator(method, design, exact + errors, options)
                if not np.abs(fitted - exact).max() < 10 * _SIGMA:
                    return ExactFit(
                        (outlier_count - 1) / row_count, outlier_count - 1, tuple(bad), exhaustive
                    )
        exhaustive &= complete
    return ExactFit(max_outliers / row_count, max_outliers, (), exhaustive)


def _generate_subsets(
    analysis: Redundancy, outlier_count: int, sample_count: int | None, rng: np.random.Generator
) -> Iterator[list[int]]:
    """Yield every set of `count` rows, or a sample from within the smallest fundamental sets."""
    if sample_count is None:
        yield from map(list, combinations(range(analysis.rows), outlier_count))
        return
    sets_by_size = sorted(analysis.fundamental_sets.values(), key=len)
    for k in range(sample_count):
        yield sorted(
            rng.choice(sets_by_size[k % len(sets_by_size)], outlier_count, replace=False).tolist()
        )


def _generate_errors(design: Array, bad: list[int], rng: np.random.Generator) -> Iterator[Array]:
    """Yield independent gross errors, then two conforming errors ``H[bad] @ direction``."""
    good = np.delete(design, bad, axis=0)
    weakest_direction = np.linalg.eigh(good.T @ good)[1][:, 0]
    spanning = good[rng.permutation(len(good))[: design.shape[1] - 1]]
    null_direction = np.linalg.eigh(spanning.T @ spanning)[1][:, 0]
    independent_errors = rng.choice([-1.0, 1.0], len(bad)) * rng.uniform(1, 10, len(bad))
    for shift in (
        independent_errors,
        design[bad] @ weakest_direction,
        design[bad] @ null_direction,
    ):
        magnitudes = np.abs(shift)
        errors = np.zeros(len(design))
        if magnitudes.max() > 0:
            errors[bad] = shift / magnitudes[magnitudes > 1e-6 * magnitudes.max()].min()
            yield errors


def _run_estimator(method: Any, design: Array, readings: Array, options: dict[str, Any]) -> Array:
    if callable(method):
        return np.asarray(method(design.copy(), readings, **options), dtype=float)
    model = Model.from_arrays(design, readings, sigma=_SIGMA if method == "hellinger" else None)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(method, **options).params["coef"].values
