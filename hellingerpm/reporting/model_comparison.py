"""The ranking of models by their cross-validated density power score."""

from collections.abc import Mapping
from numbers import Integral

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr

from hellingerpm.inference.bootstrap import MAX_VALUES
from hellingerpm.inference.dependence import INDEPENDENT, RowDependence
from hellingerpm.model import Model
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.seeds import make_generator
from hellingerpm.numerics.validation import warn_user
from hellingerpm.reporting.folds import make_folds
from hellingerpm.reporting.held_out import (
    flatten_responses,
    predict_by_importance_sampling,
    predict_by_refits,
    score_predictions,
)
from hellingerpm.results.fit import Fit
from hellingerpm.results.specification import Specification

type Candidate = Fit | tuple[Model, xr.DataTree]

# Training on a fraction 1 - 1 / K of the rows costs about 1 / (2K - 2) for each parameter, in the
# log score. Among fits that is nearly equal, but it would favor a posterior.
_FOLD_COUNT, _FOLD_COUNT_BESIDE_POSTERIOR = 10, 100


def compare_models(
    models: Mapping[str, Candidate],
    folds: int | None = None,
    random_seed: Seed = 0,
    *,
    hold_out_groups: bool = False,
) -> pd.DataFrame:
    """Rank models of one response by how well they predict held-out rows, outliers or not.

    The score is the density power score, which is proper and bounded. The log score of
    ``arviz.compare`` is unbounded, and so prefers whichever model the outliers have widened.

    Parameters
    ----------
    models : dict
        By name, a `Fit` or a pair ``(model, tree)`` of a `Model` and its posterior. They may differ
        in terms, family, method and likelihood, but not in their rows or responses.
    folds : int, optional
        The number of refits of each fit, by default 10. A posterior leaves out one row at a time,
        by importance sampling; beside one, the default is 100, so that the fits use nearly as many
        rows. If any model has `cluster`, whole clusters are held out of every model; with
        `hac_lags`, consecutive rows.
    random_seed : int, sequence of int, Generator or RandomState, default 0
        Assigns the rows to folds.
    hold_out_groups : bool, default False
        Whether to hold out whole groups of a mixed model's coarsest grouping, and so to score
        predictions for new groups. By default they are for new rows of the fitted groups.

    Returns
    -------
    pandas.DataFrame
        The best model first, with `rank`; `score_diff` from the best, its standard error `dse`, and
        the normal probability `p_worse` that the model is worse; the total `score` and its `se`;
        and a `warning` about failed refits or large Pareto k, which is otherwise empty.
    """
    specifications = _read_candidates(models)
    first = next(iter(specifications.values()))
    frequencies = first.get_frequencies()
    frequencies = np.ones(len(first.obs)) if frequencies is None else frequencies
    if folds is None:
        has_posterior = not all(isinstance(candidate, Fit) for candidate in models.values())
        has_fit = any(isinstance(candidate, Fit) for candidate in models.values())
        folds = _FOLD_COUNT_BESIDE_POSTERIOR if has_fit and has_posterior else _FOLD_COUNT
    _check_fold_count(folds, frequencies)
    dependence = _find_dependence(specifications, hold_out_groups)
    split = make_folds(frequencies, dependence, folds, make_generator(random_seed))
    predictions = [
        predict_by_refits(candidate, split)
        if isinstance(candidate, Fit)
        else predict_by_importance_sampling(*candidate, split, f"models[{name!r}]")
        for name, candidate in models.items()
    ]
    scores = score_predictions(predictions, first, split)

    is_scored = ~np.any([own.has_failed for own in predictions], axis=0)
    problems = [f"{name!r}: {own.warning}" for name, own in zip(models, predictions) if own.warning]
    if is_scored.mean() < 0.5:
        raise ValueError(f"Most refits failed, so there is no comparison. {'; '.join(problems)}.")
    if problems:
        warn_user(f"The comparison may be unreliable. {'; '.join(problems)}.")
    weights = (first.get_row_weights() / frequencies)[split.entries[1]] * is_scored
    totals = scores @ (split.held_out[split.entries] * weights)
    order = np.argsort(-totals, kind="stable")
    scores, totals = scores[order], totals[order]
    errors, difference_errors = np.split(
        split.compute_standard_errors(np.vstack([scores, scores - scores[0]]), weights), 2
    )
    differences = totals - totals[0]
    columns = {
        "rank": np.arange(order.size),
        "score_diff": differences,
        "dse": difference_errors,
        "p_worse": ndtr(-differences / np.where(difference_errors > 0, difference_errors, np.nan)),
        "score": totals,
        "se": errors,
        "warning": [predictions[index].warning for index in order],
    }
    names = list(models)
    return pd.DataFrame(columns, pd.Index([names[index] for index in order], tupleize_cols=False))


def _read_candidates(models: Mapping[str, Candidate]) -> dict[str, Specification]:
    """Return each candidate's specification, after checking that they describe the same data."""
    if not isinstance(models, Mapping):
        raise TypeError(f"models must be a dict of names and fits; got {type(models).__name__}.")
    if not models:
        raise ValueError("models is empty.")
    specifications = {}
    for name, candidate in models.items():
        match candidate:
            case Fit():
                candidate.require_converged()
                if candidate.solution.exact_fit:
                    raise ValueError(f"models[{name!r}] is an exact fit, which has no density.")
                specifications[name] = candidate.specification
            case (Model() as model, xr.DataTree()):
                specifications[name] = model.specification
            case _:
                raise TypeError(
                    f"models[{name!r}] must be a Fit, or a pair (model, tree) of a Model and its "
                    f"posterior; got {type(candidate).__name__}."
                )
    (first_name, first), *others = specifications.items()
    responses = flatten_responses(first.get_observed_data()) if others else np.empty(0)
    for name, other in others:
        subject = f"models[{name!r}] and models[{first_name!r}]"
        if len(other.obs) != len(first.obs):
            raise ValueError(
                f"{subject} have different rows: {len(other.obs):,} and {len(first.obs):,}. If a "
                "predictor has missing values, drop those rows before fitting either model."
            )
        if not np.array_equal(
            flatten_responses(other.get_observed_data()), responses, equal_nan=True
        ):
            raise ValueError(
                f"{subject} have different responses, or their rows in another order. To compare "
                "a model of log(y) with one of y, use family='lognormal'."
            )
        if not np.allclose(other.get_row_weights(), first.get_row_weights(), rtol=1e-9, atol=0):
            raise ValueError(f"{subject} have different frequency or sampling weights.")
    return specifications


def _check_fold_count(fold_count: int, frequencies: Array) -> None:
    if isinstance(fold_count, bool) or not isinstance(fold_count, Integral) or fold_count < 2:
        raise ValueError(f"folds must be an integer of at least 2; got {fold_count!r}.")
    if min(fold_count, frequencies.sum()) * frequencies.size > MAX_VALUES:
        raise ValueError(
            f"folds={fold_count:,} times {frequencies.size:,} rows exceeds the limit of "
            f"{MAX_VALUES:,}. Use fewer folds."
        )


def _find_dependence(
    specifications: Mapping[str, Specification], hold_out_groups: bool
) -> RowDependence:
    """Return the clusters that the models share, or the longest of their `hac_lags`."""
    # The dependence of a mixed model, which has `groupings`, describes its groups.
    dependences = [
        INDEPENDENT if hasattr(own, "groupings") and not hold_out_groups else own.dependence
        for own in specifications.values()
    ]
    clustered = [own for own in dependences if own.clusters]
    if hold_out_groups and not clustered:
        raise ValueError("hold_out_groups=True needs a mixed model, or a model with cluster=.")
    if not clustered:
        return max(dependences, key=lambda own: own.hac_lags or 0)
    if not all(np.array_equal(own.clusters, clustered[0].clusters) for own in clustered):
        raise ValueError("The models have different clusters or groups to hold out.")
    return clustered[0]
