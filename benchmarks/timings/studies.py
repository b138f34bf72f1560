"""Robustness studies beside the loop that a user of R or statsmodels would write."""

import numpy as np
import statsmodels.api as sm

from hellingerpm import robustness
from timings.clock import print_speed_header, print_speed_row, time_call, time_r_code

COEF = [0.0, 1.0, 1.0]
R_LOOP = """
apply(replicate({replications}, {{
  X <- cbind(1, matrix(rnorm(2 * {rows}), {rows}))
  y <- X[, 2] + X[, 3] + ifelse(runif({rows}) < 0.1, 10, rnorm({rows}))
  {fit}
}}), 1, var)[2]
"""
LMROB = 'lmrob.fit(X, y, lmrob.control(cov = "none"))$coefficients'
PEERS = {
    "hellinger": ("R `lmrob`", LMROB),
    "mm": ("R `lmrob`", LMROB),
    "huber": ("R `rlm`", "coef(rlm(X, y))"),
}


def time_simulations(rng, effort):
    print_speed_header("Simulated variance of a slope, 10% outliers")
    population = robustness.Population(coef=COEF)
    for rows, replications in [(100, 400), (10_000, 40)]:
        for method, (name, fit) in PEERS.items():

            def run_study(method=method, rows=rows, replications=replications):
                return robustness.simulate(
                    method, population, rows, 0.1, replications=replications, random_seed=1,
                    progressbar=False,
                )  # fmt: skip

            seconds, result = time_call(run_study)
            code = R_LOOP.format(replications=replications, rows=rows, fit=fit)
            peer_seconds, (variance,) = time_r_code(code, np.ones((1, 1)), [0.0])
            # The log of a ratio of two sample variances has this standard error.
            z_score = np.log(result.variance[0, 1].item() / variance) / np.sqrt(4 / replications)
            label = f"{method}, {replications} × {rows:,} rows"
            print_speed_row(label, seconds, name, peer_seconds, abs(z_score) < 4)


def time_sensitivity_curves(rng, effort):
    print_speed_header("Sensitivity curve of Huber's estimator, 129 points")
    values = np.linspace(-8, 8, 129)
    for rows in (100, 10_000):
        y = rng.normal(size=rows)

        def run_statsmodels_loop(y=y):
            fits = [sm.RLM(z, np.ones(z.size)).fit() for z in (y, *(np.r_[y, v] for v in values))]
            return (y.size + 1) * np.array([fit.params[0] - fits[0].params[0] for fit in fits[1:]])

        seconds, result = time_call(lambda y=y: robustness.sensitivity_curve("huber", y, values))
        peer_seconds, expected = time_call(run_statsmodels_loop, warm_up=False)
        is_correct = np.allclose(result.influence[0, 0], expected, atol=0.05)
        print_speed_row(f"{rows:,} rows", seconds, "statsmodels `RLM`", peer_seconds, is_correct)


PARTS = {"simulations": time_simulations, "curves": time_sensitivity_curves}
