"""Power-system state estimation with bad-data identification."""

from hellingerpm.grid.design.redundancy_analysis import Redundancy
from hellingerpm.grid.exact_fit import ExactFit, empirical_exact_fit, redundancy
from hellingerpm.grid.fit import GridFit, estimate
from hellingerpm.grid.networks.matpower import from_matpower
from hellingerpm.grid.networks.network import Network, from_branches
from hellingerpm.grid.networks.pandapower_net import from_pandapower
from hellingerpm.grid.prediction import simulate

__all__ = [
    "ExactFit",
    "GridFit",
    "Network",
    "Redundancy",
    "empirical_exact_fit",
    "estimate",
    "from_branches",
    "from_matpower",
    "from_pandapower",
    "redundancy",
    "simulate",
]
