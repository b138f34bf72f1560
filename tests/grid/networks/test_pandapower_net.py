"""Units, signs and topology, against pandapower's power flow and estimator."""

import copy

import numpy as np
import pandas as pd
import pytest

from hellingerpm.grid import estimate

pp = pytest.importorskip("pandapower")
networks = pytest.importorskip("pandapower.networks")
estimation = pytest.importorskip("pandapower.estimation")
pytestmark = [pytest.mark.pandapower, pytest.mark.filterwarnings("ignore:::pandapower")]

SIDES = {"line": ("from", "to"), "trafo": ("hv", "lv"), "trafo3w": ("hv", "mv", "lv")}


def build_result_meters(net, currents=False):
    """Return a noiseless measurement table of everything in the result tables."""
    locations = [("v", "bus", None, "vm_pu", 0.004), ("p", "bus", None, "p_mw", 0.1)]
    locations += [("q", "bus", None, "q_mvar", 0.1)]
    units = [("p", "mw", 0.1), ("q", "mvar", 0.1), ("i", "ka", 0.005)][: 2 + currents]
    for kind, sides in SIDES.items():
        locations += [(q, kind, s, f"{q}_{s}_{unit}", sd) for s in sides for q, unit, sd in units]
    rows = [
        (quantity, kind, element, side, value, sigma)
        for quantity, kind, side, column, sigma in locations
        for element, value in net[f"res_{kind}"][column].dropna().items()
    ]
    columns = ["measurement_type", "element_type", "element", "side", "value", "std_dev"]
    return pd.DataFrame(rows, columns=columns)


@pytest.fixture(scope="module")
def multivoltage_net():
    """Switches of every kind, three windings, wards, shunts, phase shifts and outages."""
    net = networks.example_multivoltage()
    net.trafo3w["shift_mv_degree"], net.trafo3w["shift_lv_degree"] = 30.0, 150.0
    net.ext_grid["va_degree"] = 12.0
    pp.create_bus(net, 110, in_service=False, index=500)
    pp.create_line(net, 33, 500, 20, "184-AL1/30-ST1A 110.0", index=300)
    pp.create_line(net, 33, 34, 20, "184-AL1/30-ST1A 110.0", in_service=False, index=200)
    pp.create_bus(net, 110, index=400)
    pp.create_switch(net, 33, pp.create_bus(net, 110, index=450), "b")
    pp.create_load(net, 450, 3, 1)
    pp.create_switch(net, 34, pp.create_bus(net, 110, index=460), "b", z_ohm=0.5)
    pp.create_load(net, 460, 2, 1)
    pp.create_ward(net, 33, 1, 1, 2, 3)
    open_transformer = pp.create_transformer(net, 33, 37, "25 MVA 110/10 kV", tap_pos=2)
    pp.create_switch(net, 37, open_transformer, "t", closed=False)
    pp.runpp(net, numba=False, tolerance_mva=1e-9, max_iteration=30)
    return net


def build_pseudo_measurements(net, rng):
    """Loads known to 30%, exact zeros at the other buses, and meters at the transformers only."""
    meters = build_result_meters(net).query("element_type == 'bus' or side == 'lv'")
    voltage = meters["measurement_type"] == "v"
    bad_fraction = np.where(meters["element_type"] == "bus", 0.3, 0.01)
    sigma = np.where(voltage, 0.004, np.maximum(bad_fraction * abs(meters["value"]), 1e-6))
    meters = meters.assign(value=rng.normal(meters["value"], sigma), std_dev=sigma)
    return meters[~voltage | (meters["element"] % 10 == 0)]


@pytest.mark.parametrize("method", ["hellinger", "mle"])
def test_exact_readings_reproduce_power_flow(multivoltage_net, method):
    meters = build_result_meters(multivoltage_net, currents=True)
    fit = estimate(multivoltage_net, meters, method=method)
    np.testing.assert_allclose(fit.params["vm_pu"], multivoltage_net.res_bus["vm_pu"], atol=1e-7)
    np.testing.assert_allclose(
        fit.params["va_degree"], multivoltage_net.res_bus["va_degree"], atol=1e-5
    )
    np.testing.assert_allclose(fit.fitted, meters["value"], atol=1e-5)


def test_exact_readings_reproduce_dc_power_flow(multivoltage_net):
    net = copy.deepcopy(multivoltage_net)
    pp.rundcpp(net, numba=False)
    fit = estimate(net, build_result_meters(net), model="dc")
    np.testing.assert_allclose(fit.params["va_degree"], net.res_bus["va_degree"], atol=1e-6)
    assert not fit.outliers.any()


def test_net_is_not_modified(multivoltage_net):
    net = copy.deepcopy(multivoltage_net)
    net.shunt["vn_kv"] = np.nan
    net.measurement = build_result_meters(net)
    before = copy.deepcopy(net)
    estimate(net)
    assert pp.toolbox.nets_equal(net, before)
    assert net._options == before._options
    np.testing.assert_equal(net._pd2ppc_lookups, before._pd2ppc_lookups)
    np.testing.assert_equal(net._ppc["bus"], before._ppc["bus"])


def test_incomplete_fused_injection_is_unused(multivoltage_net):
    meters = build_result_meters(multivoltage_net).query("element_type != 'bus' or element != 450")
    fit = estimate(multivoltage_net, meters)
    unused = fit.meters.query("verdict == 'unused'")
    assert unused["element"].tolist() == [33, 33] and not fit.outliers.any()


def test_least_squares_matches_pandapower():
    net = networks.case14()
    pp.runpp(net, numba=False)
    # pandapower's estimator wants the injections without the shunt.
    net.res_bus.loc[net.shunt["bus"], "q_mvar"] -= net.res_shunt["q_mvar"].to_numpy()
    rng = np.random.default_rng(0)
    for quantity, kind, element, side, value, sigma in build_result_meters(net).to_numpy():
        pp.create_measurement(net, quantity, kind, rng.normal(value, sigma), sigma, element, side)
    pp.create_measurement(net, "va", "bus", net.res_bus["va_degree"][5] + 0.01, 0.02, 5)
    pp.create_measurement(net, "i", "line", net.res_line["i_to_ka"][2], 0.001, 2, "to")
    fit = estimate(net, method="mle")
    estimation.estimate(net, tolerance=1e-10)
    np.testing.assert_allclose(fit.params["vm_pu"], net.res_bus_est["vm_pu"], atol=1e-8)
    np.testing.assert_allclose(fit.params["va_degree"], net.res_bus_est["va_degree"], atol=1e-6)

    lines = net.measurement.query("element_type == 'line' and side == 'to'")
    net.measurement.loc[lines.index, "side"] = net.line["to_bus"][lines["element"]].to_numpy()
    assert estimate(net, method="mle").params.equals(fit.params)


def test_identifies_bad_meters_on_ieee_300():
    net = networks.case300()
    pp.runpp(net, numba=False)
    meters, rng = build_result_meters(net), np.random.default_rng(0)
    bad = rng.random(len(meters)) < 0.05
    errors = bad * rng.choice([-1, 1], len(bad)) * rng.uniform(20, 100, len(bad))
    meters["value"] += meters["std_dev"] * (rng.normal(size=len(bad)) + errors)
    fit = estimate(net, meters)
    found = fit.outliers.values
    assert fit.converged and (found & bad).sum() >= 0.97 * max(found.sum(), bad.sum())


def test_zero_injections_with_pseudo_measurements():
    net, rng = networks.create_kerber_dorfnetz(), np.random.default_rng(0)
    pp.runpp(net, numba=False)
    for _ in range(6):
        fit = estimate(net, build_pseudo_measurements(net, rng), shunts="load")
        assert fit.converged and not fit.outliers.any()
        assert (abs(fit.params["vm_pu"] - net.res_bus["vm_pu"]) < 5 * fit.se["vm_pu"]).all()


def test_first_external_grid_is_the_reference():
    net = networks.case9()
    net.ext_grid["bus"] = 5
    pp.runpp(net, numba=False)
    pp.create_ext_grid(net, 0)
    with pytest.warns(UserWarning, match="slack buses 0,"):
        fit = estimate(net, build_result_meters(net))
    np.testing.assert_allclose(fit.params["va_degree"], net.res_bus["va_degree"], atol=1e-5)


def test_user_pf_options_apply():
    net = networks.case9()
    net.line["temperature_degree_celsius"], net.line["alpha"] = 80.0, 0.004
    pp.set_user_pf_options(net, consider_line_temperature=True)
    pp.runpp(net, numba=False)
    meters = build_result_meters(net)
    np.testing.assert_allclose(estimate(net, meters).fitted, meters["value"], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "row", "column", "value", "message"),
    [
        ("line", 300, "to_bus", 999, "Rows 300 of net.line have a to_bus"),
        ("load", 2, "bus", 999, "Rows 2 of net.load have a bus"),
        ("line", 3, "length_km", 0.0, "Rows 3 of net.line have a zero"),
        ("trafo", 1, "vk_percent", np.nan, "missing"),
    ],
)
def test_error_names_invalid_element(multivoltage_net, kind, row, column, value, message):
    net = copy.deepcopy(multivoltage_net)
    net[kind].loc[row, column] = value
    with pytest.raises(ValueError, match=message):
        estimate(net, build_result_meters(multivoltage_net))


def assert_reproduces_power_flow(net, **options):
    meters = build_result_meters(net)
    fit = estimate(net, meters, **options)
    np.testing.assert_allclose(fit.fitted, meters["value"], atol=1e-5)
    np.testing.assert_allclose(fit.params["va_degree"], net.res_bus["va_degree"], atol=1e-5)


@pytest.mark.parametrize("shunts", ["auto", "network", "load"])
def test_extended_ward_is_an_injection_under_each_shunt_convention(shunts):
    net = networks.case9()
    pp.create_xward(net, 4, 10, 5, pz_mw=8, qz_mvar=6, r_ohm=2, x_ohm=40, vm_pu=1.02)
    pp.runpp(net, numba=False)
    assert_reproduces_power_flow(net, shunts=shunts)
    assert net.xward["pz_mw"].item() == 8


def test_slack_converter_energizes_its_island():
    net = pp.create_empty_network()
    pp.create_buses(net, 4, 110)
    pp.create_ext_grid(net, 0, va_degree=10)
    pp.create_lines_from_parameters(net, [0, 2], [1, 3], 30, 0.05, 0.13, 160, 0.6)
    pp.create_load(net, 3, 10, 5)
    pp.create_line_dc_from_parameters(net, *pp.create_buses_dc(net, 2, 110), 100, 0.1, 1)
    for bus, mode_ac, mode_dc in ((1, "vm_pu", "vm_pu"), (2, "slack", "p_mw")):
        pp.create_vsc(
            net,
            bus,
            bus - 1,
            0.1,
            5,
            0.15,
            control_mode_ac=mode_ac,
            control_value_ac=1,
            control_mode_dc=mode_dc,
            control_value_dc=1.02,
        )
    pp.runpp(net, numba=False)
    assert_reproduces_power_flow(net)
    assert len(net.ext_grid) == 1


@pytest.mark.parametrize("is_user_option", [True, False])
def test_tdpf_is_rejected_and_the_remedy_works(is_user_option):
    net = pp.create_empty_network()
    pp.create_buses(net, 2, 110)
    pp.create_ext_grid(net, 0)
    pp.create_line(net, 0, 1, 30, "184-AL1/30-ST1A 110.0", tdpf=True, r_theta_kelvin_per_mw=30.0)
    net.line = net.line.assign(
        alpha=0.004, temperature_degree_celsius=20.0, air_temperature_degree_celsius=35.0
    )
    pp.create_load(net, 1, 40, 10)
    options = {"tdpf": True, "tdpf_update_r_theta": False}
    if is_user_option:
        pp.set_user_pf_options(net, **options)
    pp.runpp(net, numba=False, max_iteration=50, **({} if is_user_option else options))
    with pytest.raises(ValueError, match="tdpf is not supported.* lines 0 "):
        estimate(net, build_result_meters(net))
    net.line["r_ohm_per_km"], net.line["tdpf"] = net.res_line["r_ohm_per_km"], False
    assert_reproduces_power_flow(net)
