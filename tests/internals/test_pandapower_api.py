"""The assumptions that `convert_net` makes about pandapower's private conversion."""

import copy

import numpy as np
import pytest

from hellingerpm.internals.pandapower_api import convert_net

pp = pytest.importorskip("pandapower")
pytestmark = [pytest.mark.pandapower, pytest.mark.filterwarnings("ignore:::pandapower")]


@pytest.fixture(scope="module")
def net():
    """A net with unordered labels, one element of each branch type and an isolated bus."""
    net = pp.create_empty_network(sn_mva=10)
    for label, voltage in {7: 110, 3: 110, 5: 20, 9: 10, 11: 110, 12: 110, 20: 110}.items():
        pp.create_bus(net, voltage, index=label)
    pp.create_ext_grid(net, 7, va_degree=30)
    for label, in_service in ((4, False), (2, True)):
        pp.create_line_from_parameters(
            net, 7, 3, 1, 12.1, 121, 0, 1, index=label, in_service=in_service
        )
    pp.create_transformer3w(net, 3, 5, 9, "63/25/38 MVA 110/20/10 kV")
    pp.create_impedance(net, 7, 3, 0.1, 0.2, 10, rtf_pu=0.3, xtf_pu=0.4, bf_pu=0.01, bt_pu=0.02)
    pp.create_switch(net, 3, 11, "b")
    pp.create_switch(net, 3, 12, "b", z_ohm=1.0, index=8)
    pp.create_shunt(net, 3, q_mvar=2, p_mw=1)
    return net


@pytest.fixture(scope="module")
def case(net):
    return convert_net(net)


def test_bus_rows_are_indexed_by_label(case):
    rows = case.bus_rows
    assert rows[3] == rows[11] != rows[12]
    assert case.is_energized[rows[[7, 3, 20]]].tolist() == [True, True, False]
    assert np.flatnonzero(case.is_reference).tolist() == [rows[7]]
    assert case.angle[rows[7]] == pytest.approx(np.pi / 6)
    assert case.shunt[rows[3]] == pytest.approx(0.1 - 0.2j)


def test_branch_rows_keep_table_order_and_outages(case):
    lines = slice(*case.branch_ranges["line"])
    assert case.branch_labels["line"].tolist() == [4, 2]
    assert case.in_service[lines].tolist() == [False, True]
    np.testing.assert_allclose(case.impedance[lines], 0.01 + 0.1j)


def test_three_winding_transformer_is_a_star(case):
    hv, mv, lv = case.ends[slice(*case.branch_ranges["trafo3w"])]
    assert hv[1] == mv[0] == lv[0]
    assert [hv[0], mv[1], lv[1]] == case.bus_rows[[3, 5, 9]].tolist()


def test_asymmetric_columns_are_differences(case):
    row = case.branch_ranges["impedance"][0]
    np.testing.assert_allclose(case.impedance[row], [0.1 + 0.2j, 0.3 + 0.4j])
    np.testing.assert_allclose(case.charging[row], [0.01j, 0.02j])


def test_only_switches_with_impedance_are_branches(case):
    assert case.branch_labels["switch"].tolist() == [8]


def test_user_options_reach_the_conversion(net):
    net = copy.deepcopy(net)
    pp.set_user_pf_options(net, switch_rx_ratio=0.5)
    case = convert_net(net)
    impedance = case.impedance[case.branch_ranges["switch"][0], 0]
    assert impedance.real / impedance.imag == pytest.approx(0.5)
