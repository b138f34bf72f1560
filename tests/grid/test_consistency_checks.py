"""Warnings about systematic errors."""

import pytest

from hellingerpm.grid import estimate, from_branches, simulate


@pytest.mark.containers
@pytest.mark.parametrize(
    ("query", "factor", "message"),
    [
        ("measurement_type == 'v'", 110, "10 of 10 bus 'v'"),
        ("measurement_type == 'p' and element_type == 'bus'", -1, "of 10 bus 'p'"),
    ],
)
def test_warns_of_wrong_units_and_signs(small_case, query, factor, message):
    meters = small_case.simulate_meters()
    meters.loc[meters.eval(query), "value"] *= factor
    with pytest.warns(UserWarning, match=message):
        fit = estimate(small_case.network, meters)
    assert message in " ".join(fit.summary().split())


@pytest.mark.containers
def test_warns_of_voltage_collapse(small_case):
    meters = simulate(small_case.network, small_case.va, 0.4 * small_case.vm, random_seed=0)
    with pytest.warns(UserWarning, match="not a feasible operating point"):
        estimate(small_case.network, meters)


@pytest.mark.containers
def test_warns_of_underestimated_sigma(large_case):
    meters = large_case.simulate_meters()
    with pytest.warns(UserWarning, match="is at least 1.[6-9] times"):
        estimate(large_case.network, meters.assign(std_dev=meters["std_dev"] / 2))


@pytest.mark.containers
def test_warns_of_voltage_at_deenergized_bus(small_case):
    buses = small_case.buses.assign(in_service=small_case.buses.index != 9)
    network = from_branches(small_case.branches, buses, reference=0, base_mva=100)
    with pytest.warns(UserWarning, match="Buses 9 read a voltage"):
        estimate(network, small_case.simulate_meters())


@pytest.mark.containers
@pytest.mark.parametrize("model", ["ac", "dc"])
def test_inconsistent_reference_angle_is_released(small_case, model):
    voltages = [small_case.va, small_case.vm][: 1 + (model == "ac")]
    meters = simulate(small_case.network, *voltages, random_seed=0)

    def fit_with_angle(angle):
        net = from_branches(
            small_case.branches, small_case.buses, reference={0: 0, 8: angle}, base_mva=100
        )
        return estimate(net, meters, model=model)

    assert fit_with_angle(small_case.va[8]).se["va_degree"][8] == 0
    with pytest.warns(UserWarning, match="slack buses 8,"):
        released = fit_with_angle(0.0)
    assert released.params.equals(estimate(small_case.network, meters, model=model).params)
