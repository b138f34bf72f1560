"""Small networks with a known state."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from hellingerpm import grid


class GridCase(NamedTuple):
    branches: pd.DataFrame
    buses: pd.DataFrame
    network: grid.Network
    va: np.ndarray
    vm: np.ndarray

    def simulate_meters(self, seed=0, bad_fraction=0.0):
        """Return the full table, whose column `bad` marks errors of 20 to 100 sigma."""
        rng = np.random.default_rng(seed)
        table = grid.simulate(self.network, self.va, self.vm, random_seed=rng)
        bad = rng.permutation(len(table)) < round(bad_fraction * len(table))
        errors = rng.choice([-1, 1], len(table)) * rng.uniform(20, 100, len(table))
        return table.assign(value=table["value"] + bad * errors * table["std_dev"], bad=bad)


def build_lattice_case(side):
    """Return a square mesh with a tap changer, a phase shifter, a shunt and one leaf bus."""
    rng = np.random.default_rng(side)
    index = np.arange(side**2).reshape(side, side)
    first = np.r_[index[:, :-1].ravel(), index[:-1].ravel(), 0]
    second = np.r_[index[:, 1:].ravel(), index[1:].ravel(), side**2]
    x = rng.uniform(0.02, 0.2, len(first))
    branches = pd.DataFrame({"from_bus": first, "to_bus": second, "x": x, "r": x / 4, "b": x / 3})
    branches = branches.assign(ratio=1.0, shift_degree=0.0)
    branches.loc[1, "ratio"], branches.loc[2, "shift_degree"] = 1.04, 5.0
    buses = pd.DataFrame({"g": 0.0, "b": 0.0}, index=range(side**2 + 1))
    buses.loc[3] = 0.02, 0.3
    va = np.r_[np.add.outer(np.arange(side), np.arange(side)).ravel(), 0] * -2.0
    va[1:] += rng.normal(0, 1, side**2)
    network = grid.from_branches(branches, buses, reference=0, base_mva=100)
    return GridCase(branches, buses, network, va, rng.normal(1.02, 0.01, len(va)))


@pytest.fixture(scope="session")
def small_case():
    return build_lattice_case(3)


@pytest.fixture(scope="session")
def large_case():
    return build_lattice_case(12)


@pytest.fixture
def three_bus_jacobian():
    """The Jacobian of D'Ambrosio (2008), eq. 5.9."""
    rows = [[2, -1], [1, -1], [-1, 1], [0, 1], [-1, 0], [1, 0], [-1, -1], [-1, 2]]
    return np.array(rows, dtype=float)
