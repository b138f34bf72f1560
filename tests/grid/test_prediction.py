"""Predicted measurements and their intervals."""

import inspect

import numpy as np
import pytest

import hellingerpm as hpm
from hellingerpm.grid import estimate, simulate


def test_unmetered_flow_has_delta_method_interval(small_case):
    meters = simulate(small_case.network, small_case.va, random_seed=0)
    fit = estimate(small_case.network, meters.drop(13), model="dc")
    predicted = fit.predict(
        meters.loc[[13], ["measurement_type", "element_type", "element", "side"]]
    )
    first, second, x = small_case.branches.loc[3, ["from_bus", "to_bus", "x"]]
    slope = np.zeros(20)
    slope[[int(first), int(second)]] = np.radians([100, -100]) / x
    assert predicted["mean"].item() == pytest.approx(slope[:10] @ fit.params["va_degree"].values)
    width = predicted["mean_interval"].diff("ci_bound").item()
    assert width == pytest.approx(2 * 1.959964 * np.sqrt(slope @ fit.cov.values @ slope))


def test_bootstrap_interval_of_a_flow(small_case):
    own, baseline = (inspect.signature(kind.bootstrap) for kind in (hpm.grid.GridFit, hpm.Fit))
    assert list(own.parameters) == list(baseline.parameters)
    fit, flow = (
        estimate(small_case.network, small_case.simulate_meters(bad_fraction=0.05)),
        small_case.simulate_meters().loc[[40]],
    )
    tree = fit.bootstrap(200, random_seed=0, statistic=lambda refit: refit.predict(flow)[0])
    np.testing.assert_allclose(
        fit.predict_draws(tree, flow)[..., 0], tree["posterior"]["statistic"]
    )
    interval = hpm.bootstrap_interval(tree, kind="bca")["statistic"]
    expected = fit.predict(flow)["mean_interval"][0]
    np.testing.assert_allclose(interval, expected, atol=0.2 * np.ptp(expected.values))
    noisy = fit.predict_draws(tree, flow, "response", random_seed=0)
    assert (noisy - fit.predict_draws(tree, flow)).std() == pytest.approx(1, abs=0.2)
