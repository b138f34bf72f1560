"""Redundancy, against its definitions by exhaustive search."""

from itertools import combinations

import numpy as np
import pytest
from scipy import sparse

from hellingerpm.grid import from_branches, redundancy, simulate


def find_min_critical_set_size(design, among):
    rank = np.linalg.matrix_rank(design)
    for size in range(1, len(among) + 1):
        for rows in combinations(among, size):
            if np.linalg.matrix_rank(np.delete(design, rows, axis=0)) < rank:
                return size
    raise AssertionError


@pytest.mark.containers
def test_critical_rows_are_indices_of_the_input_table():
    chain = from_branches({"from_bus": [0, 1], "to_bus": [1, 2], "x": 0.1})
    meters = simulate(chain, np.zeros(3)).iloc[[3, 3, 5, 4]].assign(value=[0, np.nan, 0, 0])
    with pytest.warns(UserWarning, match="Dropped 1"):
        assert redundancy(chain, meters, model="dc").critical.tolist() == [3]


@pytest.mark.parametrize("seed", range(25))
def test_small_designs_are_exact_in_any_units(seed):
    rng = np.random.default_rng(seed)
    columns = 2 + seed % 5
    design = np.vstack([rng.choice([-1, 0, 0, 1, 2], (seed % 3 + 5, columns)), np.eye(columns)])
    rows = len(design)
    result = redundancy(
        design * 10 ** rng.uniform(-3, 3, (rows, 1)) * 10 ** rng.uniform(-3, 3, columns)
    )
    critical_set_size = find_min_critical_set_size(design, range(rows))
    assert result.exact and result.local_surplus["exact"].all()
    assert (result.surplus, result.max_coplanar) == (
        critical_set_size - 1,
        rows - critical_set_size,
    )
    ranks = [np.linalg.matrix_rank(np.delete(design, row, axis=0)) for row in range(rows)]
    assert result.critical.tolist() == [row for row in range(rows) if ranks[row] < columns]
    local = [find_min_critical_set_size(design, np.flatnonzero(column)) - 1 for column in design.T]
    assert result.local_surplus["surplus"].tolist() == local


def test_general_position():
    result = redundancy(np.random.default_rng(0).normal(size=(60, 3)))
    assert result.general_position and result.exact_fit_point == 28 / 60


def test_intractable_design_returns_bounds():
    result = redundancy(np.random.default_rng(0).normal(size=(400, 30)))
    assert not result.exact and result.general_position is None
    assert result.surplus_bounds[0] <= 400 - 30 <= result.surplus_bounds[1]
    assert "at most" in repr(result)


def test_large_sparse_design():
    chain = sparse.eye_array(5000, format="csr") - sparse.eye_array(5000, k=-1, format="csr")
    result = redundancy(sparse.vstack([chain, chain[:1234], chain[1235:]]))
    assert result.observable and result.critical.tolist() == [1234]
    assert result.exact and result.surplus == 0
    assert redundancy(chain[:-2]).unobservable == [4998, 4999]


def test_leaf_bus_determines_surplus(small_case):
    result = redundancy(small_case.network, simulate(small_case.network, small_case.va), model="dc")
    assert result.exact and result.surplus == 3
    assert result.local_surplus["surplus"].idxmin() == ("va_degree", 9)


def test_unobservable_design():
    result = redundancy([[1, 0, 0], [0, 1, 1], [0, 2, 2]])
    assert result.unobservable == [1, 2] and result.exact_fit_point == 0


@pytest.mark.parametrize("design", [[1, 2], [[1, np.nan]], [["a"]], np.empty((0, 2))])
def test_invalid_design_raises_error(design):
    with pytest.raises((ValueError, TypeError), match="H "):
        redundancy(design)
