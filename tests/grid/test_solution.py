"""Detectable errors, angles and bootstraps of a solution."""

import numpy as np
import pytest
from support.grid import find_leaf_meters

from hellingerpm.grid import estimate, from_branches, simulate


def test_meter_is_rejected_at_its_detectable_error(small_case):
    meters = simulate(small_case.network, small_case.va).assign(
        value=lambda table: table["true_value"]
    )
    precise = find_leaf_meters(small_case, meters)[-1]
    meters.loc[precise, "std_dev"] = 0.05
    table = estimate(small_case.network, meters, model="dc").meters
    assert table.query("verdict == 'weak'").index.tolist() == [precise]
    for row in (3, precise):
        for factor in (0.95, 1.05):
            error = factor * table["detectable_error"][row] * (meters.index == row)
            fit = estimate(
                small_case.network, meters.assign(value=meters["value"] + error), model="dc"
            )
            assert fit.outliers.sum() == fit.outliers[row] == (factor > 1)


def test_angles_are_wrapped_to_180_degrees():
    branches = {"from_bus": [0, 1], "to_bus": [1, 2], "x": 0.1, "shift_degree": [150, 0]}
    network = from_branches(branches, reference=0)
    fit = estimate(network, simulate(network, [0, -170, 178], np.ones(3), random_seed=0))
    np.testing.assert_allclose(fit.params["va_degree"], [0, -170, 178], atol=0.5)


@pytest.mark.parametrize("kind", ["parametric", "residual", "bayesian", "pairs"])
def test_bootstrap_sd_matches_standard_errors(large_case, kind):
    fit = estimate(large_case.network, large_case.simulate_meters(bad_fraction=0.05))
    tree = fit.bootstrap(100, kind, random_seed=0)
    ratio = (tree["posterior"]["va_degree"].std(("chain", "draw")) / fit.se["va_degree"])[1:]
    assert tree.attrs["failed_refits"] == 0
    # Row weights see only the residuals, which leverage distorts; 100 draws give 7% noise.
    assert ratio.median() == pytest.approx(1, abs=0.4 if kind in ("bayesian", "pairs") else 0.2)


@pytest.mark.parametrize("kind", ["parametric", "pairs"])
def test_bootstrap_samples_both_ambiguous_states(small_case, kind):
    meters = small_case.simulate_meters()
    meters.loc[find_leaf_meters(small_case, meters)[2:], "value"] += [50, -50]
    fit = estimate(small_case.network, meters)
    draws = fit.bootstrap(100, kind, random_seed=0)["posterior"]["va_degree"].values[0]
    true_values = abs(draws - small_case.va) < 8 * fit.se["va_degree"].values
    assert 0.25 < true_values[:, 9].mean() < 0.75
    # Resampled pairs have long tails at every bus, with or without a tie.
    assert true_values[:, 1:9].mean() > 0.99
    with pytest.warns(UserWarning, match="ambiguous at buses 9"):
        fit.sample(5, chains=1, tune=20, random_seed=0)
