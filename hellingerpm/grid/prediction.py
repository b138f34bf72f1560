"""Predicted measurements: at an estimate, with intervals, or at a given state."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.special import ndtri

from hellingerpm.data.tables import read_row_values, require_rows
from hellingerpm.grid.estimators.objectives import REJECTED_WEIGHT
from hellingerpm.grid.linalg.gain import allocate_gain_matrix
from hellingerpm.grid.measurements.mapping import MeterMapping, build_meter_mapping
from hellingerpm.grid.measurements.meters import locate_meters, read_meter_table
from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.networks.pandapower_net import as_network
from hellingerpm.grid.solution import GridSolution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.parallel import Seed
from hellingerpm.numerics.validation import check_positive
from hellingerpm.results.layout import CI_BOUND
from hellingerpm.results.trees import make_obs_coordinate


class VirtualMeters(NamedTuple):
    """Meters without measured values. `sigma` is NaN if the table has no ``std_dev``."""

    mapping: MeterMapping
    obs: pd.Index
    sigma: Array

    def predict_means(self, state: Array) -> Array:
        """Return h(state), with NaN for injections at fused buses, which are not identified."""
        predicted = self.mapping.broadcast_to_meters(self.mapping.equations.predict(state))
        return np.where(self.mapping.variance_fraction < 1, np.nan, predicted)


def build_virtual_meters(
    network: Network, model: str, shunt_fraction: float, data: Any
) -> VirtualMeters:
    """Locate the meters of a table, ignoring any ``value`` column."""
    table = read_meter_table(data, "data")
    has_sigma = "std_dev" in table
    meters = locate_meters(
        network, table.assign(value=0.0, **({} if has_sigma else {"std_dev": 1.0}))
    )
    mapping = build_meter_mapping(network, meters, model, shunt_fraction)
    return VirtualMeters(
        mapping, make_obs_coordinate(table.index), np.where(has_sigma, meters.sigma, np.nan)
    )


def predict_with_intervals(
    solution: GridSolution, virtual_meters: VirtualMeters, prob: float
) -> xr.Dataset:
    """Return h(x) at the estimate, with delta-method intervals from ``H inv(G) H'``."""
    mapping, equations = virtual_meters.mapping, virtual_meters.mapping.equations
    state, accepted = solution.estimate.state, solution.estimate.accepted
    # Zero-weight rows leave G unchanged, but extend its pattern to cover their own leverages.
    rows = sparse.vstack([solution.equations.linearize(state)[1], equations.linearize(state)[1]])
    gain = allocate_gain_matrix(rows.indptr, rows.indices, len(state), solution.equations.basis)
    gain.factorize(
        rows, np.r_[np.where(accepted, 1.0, REJECTED_WEIGHT), np.zeros(len(equations.form))]
    )
    variances = (
        np.abs(gain.compute_sparse_inverse(rows).compute_leverages()[len(accepted) :])
        * equations.sigma**2
    )
    mean = virtual_meters.predict_means(state)
    has_variances = solution.converged and solution.refits_accepted
    variances = mapping.broadcast_to_meters(variances) if has_variances else np.nan * mean

    def build_interval(variance: Any) -> tuple:
        offsets = np.outer(np.sqrt(variance), ndtri([(1 - prob) / 2, (1 + prob) / 2]))
        return ("obs", "ci_bound"), mean[:, None] + offsets

    return xr.Dataset(
        {
            "mean": ("obs", mean),
            "mean_interval": build_interval(variances),
            "response_interval": build_interval(variances + virtual_meters.sigma**2),
        },
        {"obs": virtual_meters.obs, **CI_BOUND},
        {"prob": prob},
    )


def predict_draws(
    network: Network, virtual_meters: VirtualMeters, draws: xr.Dataset, kind: str, random_seed: Seed
) -> xr.DataArray:
    """Return each meter's "mean" or a noisy "response", for each draw of the state."""
    if "bus" not in draws.indexes or not network.buses.isin(draws.indexes["bus"]).all():
        raise ValueError("The draws are not those of this network's buses.")
    if kind == "response" and np.isnan(virtual_meters.sigma).any():
        raise ValueError("kind='response' needs the meters' std_dev.")
    components = ["va_degree", "vm_pu"][: virtual_meters.mapping.equations.states_per_node]
    voltages = draws[components].sel(bus=network.buses).to_dataarray()
    values = np.array([
        [virtual_meters.predict_means(build_state(network, *draw)) for draw in chain]
        for chain in voltages.transpose("chain", "draw", "variable", "bus").values
    ])  # fmt: skip
    if kind == "response":
        values = np.random.default_rng(random_seed).normal(values, virtual_meters.sigma)
    coords = {"chain": draws["chain"], "draw": draws["draw"], "obs": virtual_meters.obs}
    return xr.DataArray(values, coords, tuple(coords), name="reading")


def build_state(network: Network, *components: Any) -> Array:
    """Return the state that has the buses' angles in degrees, and their magnitudes if given."""
    energized, state = network.nodes >= 0, np.zeros((network.circuit.node_count, len(components)))
    for column, name, given in zip(state.T, ("va_degree", "vm_pu"), components):
        values = read_row_values(given, name, len(energized), network.buses)[energized]
        require_rows(np.isfinite(values), network.buses[energized], f"{name} is not finite")
        column[network.nodes[energized]] = values
    state[:, 0] = np.radians(state[:, 0])
    return state.ravel()


def simulate(
    net: Any,
    va_degree: Any,
    vm_pu: Any = None,
    *,
    sigma: float | None = None,
    sigma_vm: float = 0.004,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Simulate measurements at every bus and both ends of every branch, with normal noise.

    Parameters
    ----------
    net : pandapower net or Network
    va_degree, vm_pu
        One value for each bus: labelled, or in the network's order. Without `vm_pu`, the meters
        are the active powers of the DC model.
    sigma, sigma_vm
        The noise of the power meters (by default 0.01 per unit) and of the voltage meters.
    random_seed
        Seeds the noise.

    Returns
    -------
    pandas.DataFrame
        A table of meters for `estimate`, with the noiseless readings in the column ``true_value``.
    """
    network = as_network(net)
    sigma = 0.01 * network.base_mva if sigma is None else sigma
    check_positive("sigma", sigma)
    check_positive("sigma_vm", sigma_vm)
    ac = vm_pu is not None
    state = build_state(network, *[va_degree, vm_pu][: 1 + ac])

    powers = ["p", "q"][: 1 + ac]
    locations: list[tuple] = [(q, "bus", network.buses, None) for q in ["v"] * ac + powers]
    for kind, elements in network.elements.items():
        locations += [(q, kind, elements.labels, side) for side in elements.sides for q in powers]
    columns = ("measurement_type", "element_type", "element", "side")
    table = pd.concat([pd.DataFrame(dict(zip(columns, p))) for p in locations], ignore_index=True)
    table = table.assign(
        value=0.0, std_dev=np.where(table["measurement_type"] == "v", sigma_vm, sigma)
    )
    mapping = build_meter_mapping(network, locate_meters(network, table), "ac" if ac else "dc")
    true_values = mapping.predict_meters(state)
    noise = np.random.default_rng(random_seed).normal(0.0, table["std_dev"])
    return table.assign(value=true_values + noise, true_value=true_values)
