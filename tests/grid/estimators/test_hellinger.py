"""The Hellinger estimator on networks with a known state."""

import numpy as np
import pandas as pd
import pytest

from hellingerpm.grid import estimate, from_branches, simulate


@pytest.mark.parametrize("bad_fraction", [0.0, 0.05, 0.1])
def test_fit_equals_least_squares_on_good_meters(large_case, bad_fraction):
    meters = large_case.simulate_meters(seed=1, bad_fraction=bad_fraction)
    fit = estimate(large_case.network, meters)
    good_meter_fit = estimate(large_case.network, meters[~meters["bad"]], method="mle")
    assert fit.converged
    np.testing.assert_array_equal(fit.outliers, meters["bad"])
    np.testing.assert_allclose(
        fit.params.to_dataarray(), good_meter_fit.params.to_dataarray(), atol=1e-6
    )
    np.testing.assert_allclose(fit.se.to_dataarray(), good_meter_fit.se.to_dataarray(), rtol=1e-4)
    assert fit.history["affinity"][-1] == fit.affinity > fit.history["affinity"][0]


def test_identifies_masked_errors_on_a_short_line(small_case):
    branches = small_case.branches.copy()
    branches.loc[4, ["r", "x", "b"]] = 0.0, 1e-4, 0.0
    va, vm, (first, second) = (
        small_case.va.copy(),
        small_case.vm.copy(),
        branches.iloc[4, :2].astype(int),
    )
    va[second], vm[second] = va[first] + 0.005, vm[first]
    network = from_branches(branches, small_case.buses, reference=0, base_mva=100)
    meters = simulate(network, va, vm, random_seed=2)
    bad = meters.query(
        "element_type == 'branch' and element == 4 and measurement_type == 'p'"
    ).index
    meters.loc[bad, "value"] += [40, -70]
    assert list(np.flatnonzero(estimate(network, meters).outliers)) == list(bad)


@pytest.mark.parametrize("fill", [9999.0, -9.97e36, 1e300, np.inf])
def test_fill_values_are_rejected(small_case, fill):
    meters, rows = small_case.simulate_meters(), [2, 14, 40]
    without = estimate(small_case.network, meters.drop(rows))
    meters.loc[rows, "value"] = fill
    if abs(fill) > 1e9:
        with pytest.raises(ValueError, match="meters 2, 14, 40"):
            estimate(small_case.network, meters, method="mle")
    fit = estimate(small_case.network, meters)
    assert np.flatnonzero(fit.outliers).tolist() == rows
    np.testing.assert_allclose(fit.params.to_dataarray(), without.params.to_dataarray(), atol=1e-6)
    np.testing.assert_allclose(fit.fitted[rows], meters["true_value"][rows], atol=3)


@pytest.mark.parametrize("scale", [1e-6, 1e-3])
def test_converges_with_small_sigma(large_case, scale):
    meters = large_case.simulate_meters(seed=5, bad_fraction=0.03)
    value = meters["true_value"] + scale * (meters["value"] - meters["true_value"])
    fit = estimate(
        large_case.network, meters.assign(value=value, std_dev=scale * meters["std_dev"])
    )
    assert fit.converged
    np.testing.assert_array_equal(fit.outliers, meters["bad"])


def test_zero_injection_is_a_rejectable_constraint():
    network = from_branches({"from_bus": [0, 1, 0], "to_bus": [1, 2, 2], "x": 0.1}, reference=0)
    # Bus 1 lies halfway between the phasors of its neighbours, so it draws nothing.
    midpoint = (1 + 0.98 * np.exp(-0.2j)) / 2
    va, vm = np.degrees([0, np.angle(midpoint), -0.2]), [1, abs(midpoint), 0.98]
    meters = simulate(network, va, vm, random_seed=0)
    meters.loc[[4, 7], ["value", "std_dev"]] = 0.0, 1e-12
    fit = estimate(network, meters)
    assert fit.converged and not fit.outliers.any()
    np.testing.assert_allclose(fit.fitted[[4, 7]], 0, atol=1e-5)
    meters.loc[5, ["value", "std_dev"]] = 0.0, 1e-12
    assert np.flatnonzero(estimate(network, meters).outliers).tolist() == [5]


def test_converges_with_currents_near_zero(large_case):
    branches = large_case.branches.assign(b=0.0, ratio=1.0, shift_degree=0.0)
    network, rng = from_branches(branches, reference=0), np.random.default_rng(0)
    meters = simulate(network, np.zeros(145), np.ones(145), random_seed=rng)
    currents = meters.query("measurement_type == 'p' and element_type == 'branch'")
    currents = currents.assign(measurement_type="i", value=rng.normal(0, 0.01, len(currents)))
    fit = estimate(network, pd.concat([meters, currents]))
    assert fit.converged and not fit.outliers.any()
    assert (abs(fit.params["va_degree"]) <= 5 * fit.se["va_degree"]).all()


def test_detects_shunt_convention(small_case):
    meters = small_case.simulate_meters()
    baseline = estimate(small_case.network, meters)
    meters.loc[[13, 23], "value"] -= 100 * small_case.vm[3] ** 2 * np.array([0.02, -0.3])
    fit = estimate(small_case.network, meters)
    assert not fit.outliers.any() and "shunts='load'" in fit.summary()
    np.testing.assert_allclose(fit.params.to_dataarray(), baseline.params.to_dataarray(), atol=1e-3)
    assert estimate(small_case.network, meters, shunts="network").outliers[23]
    for method in ("mle", "lnr", "l1"):
        assert "shunts='load'" in estimate(small_case.network, meters, method=method).summary()
