"""The 3-bus system of D'Ambrosio (2008), chapter 5. The true angles are 0.1 and 0.2."""

import numpy as np
import pandas as pd
import pytest

import hellingerpm as hpm

CLEAN = np.array([0, -0.1, 0.1, 0.2, -0.1, 0.1, -0.3, 0.3])
# Table 5.1: the readings that are replaced by zero.
ZEROED = [[], [7], [1, 2], [2, 3], [2, 4], [3, 7], [3, 4, 5]]
LOCATIONS = [
    ("bus", 1, None), ("branch", 0, "from"), ("branch", 0, "to"), ("branch", 1, "from"),
    ("branch", 2, "to"), ("branch", 2, "from"), ("bus", 3, None), ("bus", 2, None),
]  # fmt: skip


def build_three_bus_system(readings, x23=1.0):
    branches = pd.DataFrame({"from_bus": [1, 2, 1], "to_bus": [2, 3, 3], "x": [1, x23, 1]})
    meters = pd.DataFrame(LOCATIONS, columns=["element_type", "element", "side"])
    meters = meters.assign(measurement_type="p", value=readings, sigma=0.005)
    return hpm.grid.from_branches(branches), meters


def zero_readings(rows):
    return np.where(np.isin(np.arange(8), rows), 0.0, CLEAN)


@pytest.mark.parametrize("rows", ZEROED)
def test_table_5_1_as_a_network(rows):
    fit = hpm.grid.estimate(*build_three_bus_system(zero_readings(rows)), model="dc")
    np.testing.assert_allclose(np.radians(fit.params["va_degree"]), [0.1, 0.2, 0], atol=1e-8)
    assert np.flatnonzero(fit.outliers).tolist() == rows


@pytest.mark.parametrize("rows", ZEROED)
def test_table_5_1_as_a_regression(three_bus_jacobian, rows):
    fit = hpm.Model.from_arrays(three_bus_jacobian, zero_readings(rows), sigma=0.005).fit()
    np.testing.assert_allclose(fit.params["coef"], [0.1, 0.2], atol=1e-4)


@pytest.mark.parametrize("moved", [{3: [0, 10], 7: [-1, 11]}, {7: [-1, 11]}])
def test_leverage_cases_as_a_regression(three_bus_jacobian, moved):
    three_bus_jacobian[list(moved)] = list(moved.values())
    fit = hpm.Model.from_arrays(three_bus_jacobian, CLEAN, sigma=0.005).fit()
    np.testing.assert_allclose(fit.params["coef"], [0.1, 0.2], atol=1e-4)


@pytest.mark.parametrize("corrected", [{}, {3: 2.0}, {6: -2.1}, {3: 2.0, 6: -2.1}])
def test_leverage_cases_as_a_network(corrected):
    # A real short line also changes the injection at bus 3, which eq. 5.10 leaves as it was.
    readings = CLEAN.copy()
    readings[list(corrected)] = list(corrected.values())
    fit = hpm.grid.estimate(*build_three_bus_system(readings, x23=0.1), model="dc")
    np.testing.assert_allclose(np.radians(fit.params["va_degree"]), [0.1, 0.2, 0], atol=1e-8)


@pytest.mark.parametrize("rows", ZEROED[:-1])
def test_lms_with_the_structured_quantile_tolerates_two_outliers(rows):
    fit = hpm.grid.estimate(*build_three_bus_system(zero_readings(rows)), model="dc", method="lms")
    np.testing.assert_allclose(np.radians(fit.params["va_degree"]), [0.1, 0.2, 0], atol=1e-8)


def test_redundancy(three_bus_jacobian):
    for result in (
        hpm.grid.redundancy(three_bus_jacobian),
        hpm.grid.redundancy(*build_three_bus_system(CLEAN), model="dc"),
    ):
        assert (result.max_coplanar, result.surplus, result.exact_fit_point) == (2, 5, 2 / 8)
        assert result.exact and result.observable and result.general_position is False
        assert result.critical.size == 0
        assert result.local_surplus["surplus"].tolist() == [6, 5]
        assert list(result.fundamental_sets.values())[1].tolist() == [0, 1, 2, 3, 6, 7]


def test_empirical_exact_fit_points(three_bus_jacobian):
    assert hpm.grid.empirical_exact_fit(three_bus_jacobian) == (2 / 8, 2, (), True)
    plain = hpm.grid.empirical_exact_fit(three_bus_jacobian, lambda H, z: np.linalg.lstsq(H, z)[0])
    assert (plain.point, plain.broken_by) == (0, (0,))
