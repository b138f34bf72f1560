"""A parametric bootstrap goodness-of-fit test on the minimum Hellinger distance."""

from concurrent.futures import Executor
from functools import partial

import numpy as np
import xarray as xr

from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.estimation.options import REFIT_TOL
from hellingerpm.inference.bootstrap import MAX_DRAWS
from hellingerpm.measures.distances import convert_affinity_to_distance
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array, as_kernel_input
from hellingerpm.numerics.parallel import Seed, run_chunks, split_into_chunks
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import check_positive, warn_user
from hellingerpm.regression.problem import RegressionProblem
from hellingerpm.regression.rounding import apply_rounding
from hellingerpm.regression.solutions.affinity_maximum import AffinitySolution
from hellingerpm.regression.solutions.marginal import MarginalSolution
from hellingerpm.regression.solutions.pointwise import PointwiseSolution
from hellingerpm.regression.solutions.pooled import PooledSolution, fit_pooled
from hellingerpm.results.fit import Fit

_MAX_ROW_COUNT = 20_000_000


def goodness_of_fit(
    fit: Fit | Model,
    draws: int = 999,
    random_seed: Seed = None,
    *,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Test whether all the rows could have come from the fitted model.

    The statistic is the minimized Hellinger distance. Its distribution under the model comes from
    refits to data simulated from the fit. Outliers count against the model, although the fit
    ignores them, and so does overdispersion. In a regression the test uses the residuals'
    marginal distribution, not their dependence on the predictors.

    Parameters
    ----------
    fit : Fit or Model
        The Hellinger fit of a univariate sample or a regression. A model is fitted first.
    draws : int, default 999
        The number of refits, at most a million.
    random_seed : int, sequence of int, Generator or RandomState, optional
        A seed gives the same result however the work is split.
    executor : concurrent.futures.Executor, optional
        Runs the chunks of work. By default threads on all cores do.
    progressbar : bool, default True

    Returns
    -------
    xarray.Dataset
        `distance`; `p_value`, which is never below ``1 / (draws + 1)``; and `null_distance` over
        `draw`. Refits that failed are excluded, and counted by the attribute `failed_refits`.
    """
    check_positive("draws", draws, integer=True)
    if draws > MAX_DRAWS:
        raise ValueError(f"draws must be at most {MAX_DRAWS:,}; got {draws:,}.")
    solution = _get_testable_solution(fit.fit() if isinstance(fit, Model) else fit)
    problem = solution.problem
    if not (problem.has_unit_counts or problem.has_sampling_weights):
        problem = problem.take_rows(
            solution.repeated_rows, np.ones(round(problem.observation_count))
        )
    chunks = run_chunks(
        partial(_simulate_null_affinities, solution, problem),
        split_into_chunks(int(draws), int(np.clip(60_000 // problem.y.size, 1, 250))),
        random_seed=make_generator(random_seed),
        executor=executor,
        progressbar=progressbar,
        label="goodness of fit",
    )
    null_distances, distance = (
        convert_affinity_to_distance(np.concatenate(chunks)),
        convert_affinity_to_distance(solution.compute_affinity()),
    )
    failed = np.isnan(null_distances)
    if failed.all():
        raise ValueError(f"All {draws} refits failed, so the fit cannot be tested.")
    if failed.mean() > 0.05:
        warn_user(f"{failed.sum()} of {draws} refits failed and are excluded from the p-value.")
    null_distances = null_distances[~failed]
    # Discrete data produce ties, which must remain ties at the refits' larger tolerance.
    p_value = (1 + (null_distances**2 >= distance**2 - 1e-6 / problem.observation_count).sum()) / (
        1 + null_distances.size
    )
    return xr.Dataset(
        {"distance": distance, "p_value": p_value, "null_distance": ("draw", null_distances)},
        {"draw": np.arange(null_distances.size)},
        {"failed_refits": int(failed.sum())},
    )


def _get_testable_solution(fit: Fit) -> AffinitySolution:
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a Fit or a Model; got {type(fit).__name__}.")
    fit.require_converged()
    solution = fit.solution
    if solution.exact_fit:
        raise ValueError("The fit is exact: its residual scale is zero, so it cannot be tested.")
    if fit.method != "hellinger" or not isinstance(solution, AffinitySolution):
        raise ValueError(
            'The test needs a univariate sample or a regression, fitted by method="hellinger".'
        )
    if isinstance(solution, PointwiseSolution) and solution.scale is not None:
        raise ValueError('With density="pointwise" the test needs a known sigma.')
    if solution.problem.observation_count > _MAX_ROW_COUNT:
        raise ValueError(
            f"The test simulates every row, and is limited to {_MAX_ROW_COUNT:,} rows."
        )
    if isinstance(solution, PooledSolution) and solution.start.adjustments.overdispersed:
        # The test must detect overdispersion, so remove the fit's adjustment for it.
        without_overdispersion = solution.start.adjustments._replace(
            correlation=0.0, log_alpha=None
        )
        start = solution.start._replace(theta=solution.maximum, adjustments=without_overdispersion)
        return fit_pooled(solution.problem, start, solution.options)
    return solution


def _simulate_null_affinities(
    solution: AffinitySolution,
    problem: RegressionProblem,
    rng: np.random.Generator,
    replicate_count: int,
) -> Array:
    if isinstance(solution, MarginalSolution | PooledSolution):
        family = apply_rounding(problem, solution.start.rounded_family).family
    else:
        family = problem.family
    y = family.draw_responses(
        problem.compute_point(np.tile(solution.theta, (replicate_count, 1))), rng
    )
    optimizer_result = solution.maximize_batch(
        problem, as_kernel_input(y), None, OptimizerOptions(tol=REFIT_TOL)
    )
    return np.where(optimizer_result.converged, optimizer_result.affinity, np.nan)
