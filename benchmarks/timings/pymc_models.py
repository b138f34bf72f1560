"""Users' own PyMC models against the same models with Student-t errors, sampled by nutpie."""

import time
import warnings

import arviz as az
import pymc as pm
from pymc_models import CASES

import hellingerpm as hpm
from timings.clock import print_speed_header, print_speed_row


def add_student_t(name, **arguments):
    return pm.StudentT(name, nu=pm.Gamma("nu", 2, 0.1), **arguments)


def time_second_call(function, datasets):
    """Return the seconds and result of `function` on the second data set, after a warm-up."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        function(datasets[0])
        start = time.perf_counter()
        result = function(datasets[1])
    return time.perf_counter() - start, result


def compute_seconds_per_thousand_draws(seconds, tree, names):
    """Return the seconds that the whole call took for each 1,000 effective draws."""
    return (
        1000
        * seconds
        / float(az.ess(tree, var_names=list(names)).to_dataset().to_dataarray().min())
    )


def is_near_truth(estimates, errors, truth):
    return all(abs(estimates[name] - value) < 4 * errors[name] for name, value in truth.items())


def compare_with_student_t(name, build, truth, datasets):
    options = {"random_seed": 1, "progressbar": False, "chains": 4}
    name += f", n = {datasets[0]['y'].size:,}"
    seconds, fit = time_second_call(lambda data: hpm.Model.from_pymc(build(**data)).fit(), datasets)
    peer_seconds, _ = time_second_call(
        lambda data: pm.find_MAP(model=build(**data, errors=add_student_t), progressbar=False),
        datasets,
    )
    print_speed_row(
        f"Fit: {name}",
        seconds,
        "find_MAP",
        peer_seconds,
        is_near_truth(fit.params, fit.se, truth),
    )

    seconds, tree = time_second_call(
        lambda data: hpm.Model.from_pymc(build(**data)).sample(**options), datasets
    )
    peer = time_second_call(
        lambda data: pm.sample(model=build(**data, errors=add_student_t), quiet=True, **options),
        datasets,
    )
    draws = tree["posterior"].to_dataset()
    print_speed_row(
        f"1,000 effective draws: {name}",
        compute_seconds_per_thousand_draws(seconds, tree, truth),
        "PyMC, nutpie",
        compute_seconds_per_thousand_draws(*peer, truth),
        is_near_truth(draws.mean(), draws.std(), truth),
    )


def time_pymc_models(rng, effort):
    print_speed_header("from_pymc, on new data")
    for (name, simulate, build, truth, fraction), n in zip((*CASES, CASES[0]), (100, 180, 10_000)):
        compare_with_student_t(
            name, build, truth, [simulate(rng, fraction, n)[0] for _ in range(2)]
        )


PARTS = {"pymc_models": time_pymc_models}
