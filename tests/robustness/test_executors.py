"""A seed gives the same result on threads and on a Dask cluster of processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import hellingerpm as hpm

FIT = hpm.Model("log_light ~ log_Te", hpm.load_data("stars")).fit()


def run_bootstrap(executor):
    return FIT.bootstrap(600, random_seed=1, executor=executor, progressbar=False).posterior.dataset


def run_goodness_of_fit(executor):
    return hpm.goodness_of_fit(FIT, 600, 1, executor=executor, progressbar=False)


def run_simulation(executor):
    methods = {"hellinger": "hellinger", "mine": lambda X, y: np.linalg.lstsq(X, y)[0]}
    return hpm.robustness.simulate(
        methods, hpm.robustness.Population(coef=[0, 1]), 30, 0.1, outliers=pm.Normal.dist(9, 1),
        replications=60, random_seed=1, executor=executor, progressbar=False,
    )  # fmt: skip


def run_maximum_bias(executor):
    return hpm.robustness.maximum_bias("median", None, [0.1, 0.2], size=50, executor=executor)


def run_breakdown_point(executor):
    return hpm.robustness.breakdown_point(["median", np.mean], size=10, executor=executor)


def run_sensitivity_curve(executor):
    return hpm.robustness.sensitivity_curve("median", values=np.arange(20), executor=executor)


@pytest.mark.parametrize(
    "run",
    [
        run_bootstrap,
        run_goodness_of_fit,
        run_simulation,
        run_maximum_bias,
        run_breakdown_point,
        run_sensitivity_curve,
    ],
)
def test_result_is_independent_of_executor(run, dask_client):
    expected = run(None)
    with ThreadPoolExecutor(1) as one_thread:
        xr.testing.assert_equal(run(one_thread), expected)
    xr.testing.assert_equal(run(dask_client.get_executor()), expected)
