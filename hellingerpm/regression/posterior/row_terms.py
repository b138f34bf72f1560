"""Each row's log-likelihood and log pseudo-likelihood at each draw."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from hellingerpm.numerics.batches import evaluate_in_batches
from hellingerpm.numerics.compilation import Array, build_function
from hellingerpm.regression.objectives.pseudo_likelihood import PseudoLikelihood
from hellingerpm.regression.prediction import PredictionRows, compute_data_point
from hellingerpm.regression.problem import RegressionProblem


def compute_pointwise_log_likelihood(
    problem: RegressionProblem, theta: Array, rows: PredictionRows
) -> Array:
    """Return the log density of each response at each row of `theta`, in the data's units."""
    family = problem.family
    y = problem.response if family.location_scale else problem.y
    evaluate: Any = family.compute_logp_and_scores
    if family.smoothed_logp is not None:
        # The family's kernel is of the smoothed density, so interpret the exact one.
        inputs = [
            pt.tensor(shape=[1 if length == 1 else None for length in part.shape])
            for part in (np.tile(y, (2, 1)), *compute_data_point(problem, theta[[0, 0]], rows))
        ]
        function = build_function(inputs, [family.logp(*inputs, exact=True)], "FAST_COMPILE")
        evaluate = lambda y, point: function(y, *point)  # noqa: E731

    def compute_logp(batch: Array) -> Array:
        return evaluate(np.tile(y, (len(batch), 1)), compute_data_point(problem, batch, rows))[0]

    return evaluate_in_batches(compute_logp, theta, y.size)


def compute_pseudo_likelihood_terms(likelihood: PseudoLikelihood, theta: Array) -> Array:
    """Return one observation's term for each row, at each row of `theta`; 0 for omitted rows."""
    problem, rows, logp = likelihood.problem, likelihood.rows, pt.dmatrix()
    terms = likelihood.builder(logp, likelihood.data) / problem.counts[rows]
    evaluate = build_function([logp], [terms], "FAST_COMPILE")

    def compute_terms(batch: Array) -> Array:
        y, result = np.tile(problem.y, (len(batch), 1)), np.zeros((len(batch), problem.y.size))
        row_logp = problem.family.compute_logp_and_scores(y, problem.compute_point(batch))[0]
        result[:, rows] = evaluate(row_logp[:, rows])[0]
        return result

    return evaluate_in_batches(compute_terms, theta, problem.y.size)
