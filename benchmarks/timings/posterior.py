"""Posteriors beside PyMC's Student-t model under nutpie, and the start of a new process."""

import os
import subprocess
import sys
import tempfile
import time

import arviz as az
import numpy as np
import pymc as pm
from cases import simulate_contaminated
from report import print_header, print_row

import hellingerpm as hpm
from timings.clock import format_duration, print_speed_header, print_speed_row

FIRST_FIT = (
    "import hellingerpm as h; h.Model('log_light ~ log_Te', h.load_data('stars')).fit().summary()"
)


def sample_hellinger(X, y):
    return hpm.Model.from_arrays(X, y).sample(random_seed=1, progressbar=False)


def sample_student_t(X, y, draws=1000):
    with pm.Model():
        coef = pm.Normal("coef", 0, 20, shape=X.shape[1])
        sigma, nu = pm.HalfNormal("sigma", 10), pm.Gamma("nu", 2, 0.1)
        pm.StudentT("y", nu=nu, mu=X @ coef if X.shape[1] > 1 else coef[0], sigma=sigma, observed=y)
        return pm.sample(
            draws, tune=draws, chains=4 if draws == 1000 else 2, cores=os.cpu_count(),
            random_seed=1, progressbar=False, compute_convergence_checks=False, quiet=True,
        )  # fmt: skip


def time_effective_draws(sample, *arguments):
    """Return the whole call's seconds for 1,000 effective draws of the worst coefficient."""
    start = time.perf_counter()
    tree = sample(*arguments)
    seconds = time.perf_counter() - start
    return 1000 * seconds / float(az.ess(tree, var_names=["coef"])["coef"].min()), tree


def time_posterior(rng, effort):
    print_speed_header("1,000 effective draws")
    for n, p in ((200, 3), (3000, 5), (30_000, 5), (1_000_000, 1)):
        # Warm up both samplers on other data, so that their compilation caches are populated.
        for sample in (sample_hellinger, sample_student_t):
            sample(*simulate_contaminated("normal", rng, min(n, 200), p)[:2])
        X, y, beta, _ = simulate_contaminated("normal", rng, n, p)
        seconds, tree = time_effective_draws(sample_hellinger, X, y)
        peer_seconds = time_effective_draws(sample_student_t, X, y, 1000 if n < 10**5 else 300)[0]
        draws = tree.posterior.coef
        is_correct = (
            abs(draws.mean(("chain", "draw")) - beta) < 4.5 * draws.std(("chain", "draw"))
        ).all()
        print_speed_row(f"{n:,} × {p}", seconds, "PyMC's Student-t", peer_seconds, bool(is_correct))


def time_startup(rng, effort):
    print_header("A new process", "Time")

    def time_process(code, environment):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", code], env=environment, check=True, capture_output=True
        )
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as cache_directory:
        cache_environment = os.environ | {
            "NUMBA_CACHE_DIR": cache_directory,
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
        }
        print_row(
            "Import to first summary, the first time ever",
            format_duration(time_process(FIRST_FIT, cache_environment)),
        )
        for name, code in (
            ("Later", FIRST_FIT),
            ("Importing PyMC alone", "import pymc"),
        ):
            print_row(
                name,
                format_duration(
                    np.median([time_process(code, cache_environment) for _ in range(3)])
                ),
            )


PARTS = {"posterior": time_posterior, "start_up": time_startup}
