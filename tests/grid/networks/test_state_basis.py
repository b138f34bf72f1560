"""Near-zero impedances, against the same network with impedances that are merely small."""

import numpy as np
import pytest

from hellingerpm.grid import estimate, from_branches, simulate

# Branches of the 3 by 3 lattice: at the reference bus, a chain, a loop, and the tap changer.
COUPLERS = {"reference": [0], "chain": [4, 5], "loop": [3, 5, 10, 11], "tap": [1]}


def simulate_couplers(case, couplers, reactance, model="ac"):
    """Return a network and its meters, with flows and noise that do not depend on `reactance`."""
    branches, rng = case.branches.copy(), np.random.default_rng(0)
    branches.loc[couplers, ["r", "x", "b"]] = 0.0, reactance, 0.0
    angle, magnitude = case.va.copy(), case.vm.copy()
    solved = {branches.loc[couplers[0], "from_bus"]}
    for branch in branches.loc[couplers * 2].itertuples():
        for known, other in ((branch.from_bus, branch.to_bus), (branch.to_bus, branch.from_bus)):
            if known in solved and other not in solved:
                angle[other] = angle[known] + reactance * rng.normal(0, 20)
                magnitude[other] = magnitude[known] / branch.ratio + reactance * rng.normal(0, 0.2)
                solved.add(other)
    network = from_branches(branches, case.buses, reference=0, base_mva=100)
    return network, simulate(network, angle, magnitude if model == "ac" else None, random_seed=1)


def assert_same_fit(fit, expected):
    assert fit.converged
    np.testing.assert_array_equal(fit.outliers, expected.outliers)
    np.testing.assert_allclose(fit.params.to_dataarray(), expected.params.to_dataarray(), atol=2e-3)
    np.testing.assert_allclose(
        fit.se.to_dataarray(), expected.se.to_dataarray(), rtol=0.01, atol=1e-4
    )


@pytest.mark.parametrize("model", ["ac", "dc"])
@pytest.mark.parametrize("couplers", COUPLERS.values(), ids=COUPLERS)
def test_fit_converges_to_the_zero_impedance_limit(small_case, couplers, model):
    fits = []
    for reactance in (1e-10, 2e-5):
        network, meters = simulate_couplers(small_case, couplers, reactance, model)
        bad = meters.query(f"side == 'to' and element == {couplers[0]}").index[0]
        meters.loc[bad, "value"] += 40
        fits.append(estimate(network, meters, model=model, shunts="network"))
    assert_same_fit(*fits)
    assert np.flatnonzero(fits[0].outliers).tolist() == [bad]
    widths = [fit.predict()["mean_interval"].diff("ci_bound") for fit in fits]
    np.testing.assert_allclose(*widths, rtol=0.01)


def test_injections_alone_observe_both_ends_of_a_coupler(small_case):
    cases = [simulate_couplers(small_case, COUPLERS["chain"], x) for x in (1e-10, 2e-5)]
    assert_same_fit(
        *(estimate(net, meters.query("element_type == 'bus'")) for net, meters in cases)
    )
    network, meters = cases[0]
    with pytest.raises(ValueError, match="not observable"):
        estimate(
            network, meters.query("element_type == 'bus' and element not in (7, 8)"), model="dc"
        )


def test_posterior_is_whitened(small_case):
    fit = estimate(*simulate_couplers(small_case, COUPLERS["chain"], 1e-10))
    factor = fit.specification.prepare_posterior("hellinger").density.covariance_factor
    np.testing.assert_allclose(np.linalg.norm(factor, axis=1)[::2], fit.se["vm_pu"], rtol=0.01)


def test_impedance_below_float_resolution_raises_error(small_case):
    with pytest.raises(ValueError, match="impedance is too small.*Merge its two buses"):
        estimate(*simulate_couplers(small_case, COUPLERS["chain"], 1e-15))
