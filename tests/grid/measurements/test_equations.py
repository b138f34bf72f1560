"""The measurement equations, against the pi model and finite differences."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest

from hellingerpm.grid.posterior.pymc_model import build_prediction_graph
from hellingerpm.grid.specification import build_specification


def test_simulated_readings_follow_the_pi_model(small_case):
    voltage = small_case.vm * np.exp(1j * np.radians(small_case.va))
    injection = abs(voltage) ** 2 * (small_case.buses["g"] - 1j * small_case.buses["b"]).to_numpy()
    flows = []
    for branch in small_case.branches.itertuples():
        secondary = (
            voltage[branch.from_bus] / branch.ratio / np.exp(1j * np.radians(branch.shift_degree))
        )
        ends = np.array([secondary, voltage[branch.to_bus]])
        current = (ends - ends[::-1]) / (branch.r + 1j * branch.x) + 0.5j * branch.b * ends
        flows.append(ends * current.conj())
        injection[[branch.from_bus, branch.to_bus]] += flows[-1]
    powers = [part for s in (injection, *np.transpose(flows)) for part in (s.real, s.imag)]
    expected = np.r_[small_case.vm, 100 * np.concatenate(powers)]
    np.testing.assert_allclose(small_case.simulate_meters()["true_value"], expected, atol=1e-9)


@pytest.mark.parametrize("model", ["ac", "dc"])
def test_jacobian_and_graph_match_finite_differences(small_case, model):
    extra = pd.DataFrame(
        [("i", "branch", 1, "from"), ("i", "branch", 2, "to"), ("va", "bus", 4, None)],
        columns=["measurement_type", "element_type", "element", "side"],
    ).assign(value=0.0, std_dev=0.1)
    meters = pd.concat([small_case.simulate_meters(), extra], ignore_index=True)
    equations = build_specification(small_case.network, meters, model, "network").mapping.equations
    state = equations.flat_start + np.random.default_rng(0).normal(
        0, 0.1, len(equations.flat_start)
    )
    steps = 1e-6 * np.diag(equations.free)
    derivatives = [
        (equations.predict(state + h) - equations.predict(state - h)) / 2e-6 for h in steps
    ]
    jacobian = equations.linearize(state)[1].toarray() * equations.sigma[:, None]
    np.testing.assert_allclose(jacobian, np.transpose(derivatives), atol=1e-5)
    graph = build_prediction_graph(equations, pt.as_tensor(state)).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(graph, equations.predict(state), atol=1e-9)
