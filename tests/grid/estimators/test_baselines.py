"""The classical state estimators."""

import numpy as np
import pytest

import hellingerpm as hpm
from hellingerpm.grid import estimate, simulate


@pytest.mark.parametrize("method", ["lnr", "l1"])
def test_baselines_identify_isolated_errors(small_case, method):
    meters = small_case.simulate_meters(seed=3, bad_fraction=0.04)
    fit = estimate(small_case.network, meters, method=method)
    assert fit.converged and fit.outliers[meters["bad"].to_numpy()].all()
    np.testing.assert_allclose(fit.params["va_degree"], small_case.va, atol=0.15)


def test_least_absolute_value_matches_dense_method(small_case):
    meters = simulate(small_case.network, small_case.va, random_seed=4)
    readings = [
        simulate(small_case.network, va)["true_value"]
        for va in np.vstack([np.zeros(10), np.eye(10)[1:]])
    ]
    design = np.transpose(readings[1:]) - readings[0].to_numpy()[:, None]
    dense = hpm.Model.from_arrays(design, (meters["value"] - readings[0]).to_numpy()).fit("l1")
    fit = estimate(small_case.network, meters, model="dc", method="l1")
    assert abs(fit.residuals).sum() == pytest.approx(float(abs(dense.residuals).sum()))
