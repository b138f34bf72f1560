"""The `Specification` of a state-estimation problem: a network and its meters."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from hellingerpm.estimation.optimizer import OptimizerOptions
from hellingerpm.grid import prediction
from hellingerpm.grid.estimators import baselines
from hellingerpm.grid.estimators.hellinger import (
    fit_hellinger,
    fit_initial_estimate,
    update_shunt_convention,
)
from hellingerpm.grid.estimators.least_squares import StateEstimate
from hellingerpm.grid.estimators.subset_search import REJECTION_PENALTY
from hellingerpm.grid.linalg.gain import GainMatrix
from hellingerpm.grid.linalg.observability import find_unobservable_states
from hellingerpm.grid.measurements.equations import CURRENT_MAGNITUDE, MeasurementEquations
from hellingerpm.grid.measurements.mapping import MeterMapping, build_meter_mapping
from hellingerpm.grid.measurements.meters import Meters, locate_meters
from hellingerpm.grid.networks.network import Network
from hellingerpm.grid.networks.pandapower_net import as_network, is_pandapower
from hellingerpm.grid.networks.tables import format_label_list
from hellingerpm.grid.posterior.density import MAX_BUSES
from hellingerpm.grid.posterior.posterior import GridPosterior
from hellingerpm.grid.solution import GridSolution, build_solution
from hellingerpm.inference.solution import Solution
from hellingerpm.numerics.compilation import Array
from hellingerpm.numerics.validation import check_choice, check_positive, warn_user
from hellingerpm.results.layout import ParameterLayout, Variable
from hellingerpm.results.posterior import require_posterior
from hellingerpm.results.specification import Specification
from hellingerpm.results.trees import (
    make_obs_coordinate,
)

_ESTIMATORS: dict[str, Any] = {
    "hellinger": fit_hellinger,
    "mle": baselines.fit_all_rows,
    "lnr": baselines.fit_largest_normalized_residual,
    "l1": baselines.fit_least_absolute_value,
    "lms": baselines.fit_least_median_of_squares,
}
# In standard deviations. A larger reading loses the other rows to round-off error.
_MAX_LEAST_SQUARES_READING = 1e9
# In standard errors. The convergence tolerance is at least ten times the round-off error.
_MAX_ROUNDOFF = 0.02
_SHUNT_FRACTIONS = {"auto": 1.0, "network": 1.0, "load": 0.0}


class GridSpecification(Specification):
    """The validated meters of a network, and their equations under the AC or the DC model."""

    def __init__(
        self, network: Network, meters: Meters, mapping: MeterMapping, model: str, shunts: str
    ) -> None:
        self.network, self.meters, self.mapping = network, meters, mapping
        self.model, self.shunts = model, shunts
        self.solutions: dict[str, GridSolution] = {}
        self.released_references = network.buses[:0]
        self.obs = make_obs_coordinate(meters.table.index)
        variables = (Variable("va_degree", ("bus",)), Variable("vm_pu", ("bus",)))
        self.layout = ParameterLayout(variables, {"bus": network.buses})

    def describe(self) -> dict[str, str]:
        unused = np.sum(self.mapping.row < 0)
        return {
            "Model": f"{self.model.upper()}, {self.network!r}",
            "Meters": f"{len(self.obs):,}" + (f", of which {unused:,} unused" if unused else ""),
        }

    def compute_flat_start_jacobian(self) -> sparse.csr_array:
        """Return the Jacobian at the flat start, with the rows of current magnitudes zeroed."""
        equations = self.mapping.equations
        _, jacobian = equations.linearize(equations.flat_start)
        jacobian.data *= np.repeat(equations.form != CURRENT_MAGNITUDE, np.diff(jacobian.indptr))
        return jacobian

    def find_unobservable_buses(self, gain: GainMatrix) -> pd.Index:
        states = find_unobservable_states(
            gain, self.compute_flat_start_jacobian(), True, self.mapping.equations.free
        )
        return self.network.buses[self.mapping.get_bus_mask(states)]

    def _check_resolution(self) -> None:
        """Raise a ValueError if float64 voltages cannot resolve the flow on a branch."""
        equations = self.mapping.equations
        if equations.basis is None or equations.roundoff_step_norm <= _MAX_ROUNDOFF:
            return
        errors = abs(equations.coefficients).sum(axis=1) / equations.sigma
        labels = self.obs[self.mapping.broadcast_to_meters(errors > errors.max() / 10, False)]
        raise ValueError(
            f"Meters {format_label_list(labels)} are at a branch whose impedance is too small for "
            "their std_dev: its voltage drop is lost to round-off error. Merge its two buses, or "
            "model it as a closed switch."
        )

    def solve(
        self, method: str, *, tol: float = 1e-6, max_iter: int = 100, **options: Any
    ) -> GridSolution:
        check_choice("method", method, _ESTIMATORS)
        check_positive("tol", tol)
        check_positive("max_iter", max_iter, integer=True)
        valid_options = [
            "tol",
            "max_iter",
            *list(inspect.signature(_ESTIMATORS[method]).parameters)[4:],
        ]
        for name, value in options.items():
            if name not in valid_options:
                raise TypeError(
                    f"method={method!r} has no option {name!r}. It takes: "
                    f"{', '.join(valid_options)}."
                )
            check_positive(name, value)
        equations = self.mapping.equations
        fill_values = equations.out_of_range & (
            np.abs(equations.reading) > _MAX_LEAST_SQUARES_READING * equations.sigma
        )
        if method == "mle" and fill_values.any():
            labels = self.obs[self.mapping.broadcast_to_meters(fill_values, False)]
            raise ValueError(
                f"The readings of meters {format_label_list(labels)} are out of range, and least "
                "squares cannot reject them. Remove them, or use method='hellinger'."
            )
        self._check_resolution()
        gain = equations.allocate_gain()
        if len(unobservable := self.find_unobservable_buses(gain)):
            raise ValueError(
                f"The network is not observable: the meters do not determine the voltage at "
                f"buses {format_label_list(unobservable)}. Add meters there (zero injections "
                "count), and give "
                "each island a reference."
            )
        equations, start = fit_initial_estimate(equations, gain, self.shunts == "auto")
        optimizer_options = OptimizerOptions(tol=tol, max_iter=max_iter)

        def run_estimator(
            method: str, equations: MeasurementEquations, start: StateEstimate, **options: Any
        ) -> None:
            estimator = partial(_ESTIMATORS[method], **options)
            mapping = self.mapping._replace(equations=equations)
            estimate = estimator(equations, gain, start, optimizer_options)
            self.solutions[method] = build_solution(mapping, estimate, method, estimator, gain)

        # The initial shunt convention is provisional. The Hellinger fit selects it for all methods.
        detect_shunts = self.shunts == "auto" and equations.shunt.any()
        if detect_shunts or method == "hellinger":
            run_estimator("hellinger", equations, start)
        if detect_shunts:
            robust_solution = self.solutions["hellinger"]
            equations = update_shunt_convention(
                equations, robust_solution.estimate, robust_solution.leverages
            )
            if equations is not robust_solution.equations:
                run_estimator("hellinger", equations, robust_solution.estimate)
        if method != "hellinger":
            run_estimator(method, equations, start, **options)
        return self.solutions[method]

    def prepare_posterior(self, likelihood: str, calibrate: bool = True) -> GridPosterior:
        """Return the posterior under `likelihood`, centered on the corresponding estimate.

        The meters' noise is known and independent, so `calibrate` has no effect.
        """
        check_choice("likelihood", likelihood, ("hellinger", "standard"))
        if (node_count := self.network.circuit.node_count) > MAX_BUSES:
            raise ValueError(
                f"The posterior is limited to {MAX_BUSES} buses; this network has {node_count:,}. "
                "Use se or bootstrap."
            )
        method = "hellinger" if likelihood == "hellinger" else "mle"
        solution = self.solutions.get(method) or self.solve(method)
        if (ambiguous := solution.mapping.get_bus_mask(solution.ambiguity.states)).any():
            warn_user(
                "The state is ambiguous at buses "
                f"{format_label_list(self.network.buses[ambiguous])}. Chains rarely move between "
                "modes, so the draws understate the uncertainty there; bootstrap samples each mode."
            )
        require_posterior(solution, solution.converged)
        return GridPosterior(solution, likelihood, self.network, self.layout, self.obs)

    def predict_fit(self, solution: Solution, data: Any, prob: float) -> xr.Dataset:
        assert isinstance(solution, GridSolution)
        table = self.meters.table if data is None else data
        shunt_fraction = solution.equations.shunt_fraction
        virtual_meters = prediction.build_virtual_meters(
            self.network, self.model, shunt_fraction, table
        )
        return prediction.predict_with_intervals(solution, virtual_meters, prob)

    def predict_draws(
        self, draws: xr.Dataset, data: Any, kind: str, random_seed: Any
    ) -> xr.DataArray:
        check_choice("kind", kind, ("mean", "response"))
        # All methods use the same shunt convention.
        shunt_fraction = next(iter(self.solutions.values())).equations.shunt_fraction
        table = self.meters.table if data is None else data
        virtual_meters = prediction.build_virtual_meters(
            self.network, self.model, shunt_fraction, table
        )
        return prediction.predict_draws(self.network, virtual_meters, draws, kind, random_seed)

    def compute_quantile_residuals(self, solution: Solution) -> tuple[Array, Array]:
        """Return each meter's normalized residual, or NaN for an unused or a critical meter."""
        assert isinstance(solution, GridSolution)
        is_testable = np.isfinite(solution.compute_detectable_errors())
        residuals = np.where(is_testable, solution.normalized_residuals, np.nan)
        return (solution.mapping.broadcast_to_meters(residuals),) * 2

    def get_observed_data(self) -> xr.Dataset:
        return xr.Dataset({"reading": ("obs", self.meters.value.copy())}, {"obs": self.obs})


def build_specification(net: Any, meters: Any, model: str, shunts: str) -> GridSpecification:
    """Validate the arguments of `estimate`, and build the measurement equations."""
    check_choice("shunts", shunts, _SHUNT_FRACTIONS)
    network = as_network(net)
    if meters is None and is_pandapower(net):
        meters = net.measurement
    located = locate_meters(network, meters)
    mapping = build_meter_mapping(network, located, model, _SHUNT_FRACTIONS[shunts])
    return GridSpecification(network, located, mapping, model, shunts)


def select_references(specification: GridSpecification) -> GridSpecification:
    """Keep one reference in each island if a Wald test rejects the angle of any other."""
    circuit = specification.network.circuit
    reduced = circuit.keep_first_references()
    if len(reduced.references) == len(circuit.references):
        return specification
    network = replace(specification.network, circuit=reduced)
    meters, model, shunts = specification.meters, specification.model, specification.shunts
    mapping = build_meter_mapping(network, meters, model, _SHUNT_FRACTIONS[shunts])
    candidate = GridSpecification(network, meters, mapping, model, shunts)
    if len(candidate.find_unobservable_buses(mapping.equations.allocate_gain())):
        return specification
    solution = candidate.solve("hellinger")
    states = circuit.references * mapping.equations.states_per_node
    errors = np.angle(np.exp(1j * (solution.estimate.state[states] - circuit.reference_angles)))
    rejected = mapping.equations.free[states] & (
        errors**2 > REJECTION_PENALTY * solution.state_variances[states]
    )
    if not (solution.converged and rejected.any()):
        return specification
    buses = network.buses[network.get_first_bus_indices()]
    candidate.released_references = buses[circuit.references[rejected]]
    return candidate
