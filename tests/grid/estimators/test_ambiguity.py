"""Alternative subsets and critical measurements."""

import numpy as np
import pandas as pd
import pytest
from support.grid import find_leaf_meters

from hellingerpm.grid import estimate, from_branches, simulate


def test_conforming_errors_at_a_leaf_are_ambiguous(small_case):
    meters = small_case.simulate_meters()
    leaf_meters = find_leaf_meters(small_case, meters)
    assert not estimate(small_case.network, meters).ambiguous.any()
    meters.loc[leaf_meters[2:], "value"] += [50, -50]
    fit = estimate(small_case.network, meters)
    assert np.flatnonzero(fit.ambiguous).tolist() == [9]
    assert set(leaf_meters) <= set(np.flatnonzero(fit.verdicts == "ambiguous"))
    assert "buses 9" in fit.summary()

    meters.loc[leaf_meters[2], "value"] += 30
    fit = estimate(small_case.network, meters)
    assert not fit.ambiguous.any()
    assert list(np.flatnonzero(fit.verdicts == "bad")) == list(leaf_meters[2:])


def test_error_in_a_critical_set_is_ambiguous():
    ring = pd.DataFrame({"from_bus": range(8), "to_bus": np.roll(range(8), -1), "x": 0.1})
    network = from_branches(ring)
    meters = simulate(network, np.zeros(8), random_seed=0).query("side == 'from'")
    fit = estimate(network, meters.assign(value=meters["value"] + np.eye(8)[3]), model="dc")
    assert (fit.verdicts == "ambiguous").all()
    assert fit.ambiguous[:-1].all()


def test_fill_value_in_a_critical_meter_leaves_bus_unobservable(small_case):
    meters = simulate(small_case.network, small_case.va, random_seed=0)
    critical_row, *others = find_leaf_meters(small_case, meters)
    meters = meters.drop(others)
    fit = estimate(small_case.network, meters, model="dc")
    assert fit.meters.query("verdict == 'critical'").index.tolist() == [critical_row]
    meters.loc[critical_row, "value"] = 1e300
    fit = estimate(small_case.network, meters, model="dc")
    assert np.flatnonzero(fit.ambiguous).tolist() == [9]
    with pytest.warns(UserWarning, match="leave buses 9 unobservable"):
        fit.bootstrap(2)
