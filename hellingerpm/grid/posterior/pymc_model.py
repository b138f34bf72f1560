"""The posterior of a grid's state as a PyMC model, for users to extend."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import sparse

from hellingerpm.estimation.affinity import (
    build_affinity_terms,
    compute_pointwise_coefficient,
)
from hellingerpm.grid.measurements.equations import (
    CURRENT_MAGNITUDE,
    POWER,
    VOLTAGE_MAGNITUDE,
    MeasurementEquations,
)
from hellingerpm.grid.posterior.density import GridDensity
from hellingerpm.inference.pymc_terms import (
    build_floored_logp,
    replace_likelihood,
)
from hellingerpm.inference.stacked_priors import (
    Bijection,
    add_stacked_variable,
    compute_conditional_factor,
)
from hellingerpm.numerics.compilation import Array


def build_model(density: GridDensity, buses: pd.Index, obs: pd.Index) -> pm.Model:
    """Return a model with the free `va_degree` and `vm_pu`, and the observed `reading`."""
    mapping, equations = density.mapping, density.mapping.equations
    sigma, center = equations.sigma, density.center
    # Unwrap each angle reading to within 180 degrees of its fitted value.
    reading = equations.clipped_readings.clip(-1e100, 1e100)
    nearest = equations.predict(center) + sigma * equations.compute_residuals(center)
    reading[equations.angle_rows] = nearest[equations.angle_rows]

    with pm.Model(coords={"bus": buses, "obs": obs[mapping.get_first_meter_indices()]}) as model:
        state = pt.as_tensor(equations.flat_start)
        for component, name in enumerate(("va_degree", "vm_pu")):
            indices, values = _add_bus_variable(density, name, component)
            state = state[indices].set(values)
        pm.Deterministic("state", state[density.free])
        expected = build_prediction_graph(equations, state)
        if (density.log_likelihood_fractions == 1).all():
            pm.Normal("reading", expected, sigma, observed=reading, dims="obs")
            return model
        pm.CustomDist(
            "reading",
            expected,
            dist=lambda mean, size: pm.Normal.dist(mean, sigma, size=size),
            logp=lambda value, mean: build_floored_logp(pm.Normal.dist(mean, sigma), value),
            observed=reading,
            dims="obs",
        )
        normal_logp = build_floored_logp(pm.Normal.dist(expected, sigma), pt.as_tensor(reading))
        smoothed_sigma = np.sqrt(2) * sigma
        affinity_terms = build_affinity_terms(
            density.affinity_multipliers * compute_pointwise_coefficient(smoothed_sigma),
            pm.logp(pm.Normal.dist(expected, smoothed_sigma), reading),
        )
        replace_likelihood(
            "reading",
            (density.log_likelihood_fractions * normal_logp + affinity_terms).sum(),
            normal_logp,
        )
    return model


def _add_bus_variable(density: GridDensity, name: str, component: int) -> tuple[Array, Any]:
    """Add the buses' angles or magnitudes. Return the indices and values of their free states."""
    mapping, equations = density.mapping, density.mapping.equations
    buses = np.arange(mapping.bus_offset.size).reshape(2, -1)[component]
    is_own = density.free % equations.states_per_node == component
    indices, fixed_state = density.free[is_own], equations.flat_start.copy()
    fixed_state[indices] = 0.0
    offset = mapping.compute_bus_voltages(fixed_state)[buses]
    if not indices.size:
        pm.Deterministic(name, pt.as_tensor(offset), dims="bus")
        return indices, np.zeros(0)
    entries = mapping.bus_map[buses][:, indices].tocoo()
    first = np.unique(entries.col, return_index=True)[1]
    first_buses, units = entries.row[first], entries.data[first]
    bijection = Bijection(
        lambda states: _multiply_sparse(entries, entries.data, states) + offset,
        lambda values: (values[first_buses] - offset[first_buses]) / units,
    )
    variable = add_stacked_variable(
        name,
        [pm.Normal.dist(equations.flat_start[indices], density.prior_sd[is_own])],
        density.center[indices],
        compute_conditional_factor(np.linalg.inv(density.covariance_factor)[:, is_own]),
        ("bus",),
        bijection,
    )
    return indices, bijection.inverse(variable)


def build_prediction_graph(
    equations: MeasurementEquations, state: TensorVariable
) -> TensorVariable:
    """Return `MeasurementEquations.predict` as a PyTensor graph."""
    form, entries = equations.form, equations.coefficients.tocoo()
    angle = state[:: equations.states_per_node]
    shunt = equations.shunt_fraction * equations.shunt
    if equations.states_per_node == 1:
        return _multiply_sparse(entries, entries.data.real, angle) + shunt + equations.offset
    magnitude = state[1::2]
    real, imaginary = magnitude * pt.cos(angle), magnitude * pt.sin(angle)
    # Magnitude and angle rows reuse the sum that gives a current's real part.
    entry_form = form[entries.row]
    first = pt.concatenate([real, magnitude, angle])[
        entries.col + entries.shape[1] * np.maximum(entry_form - VOLTAGE_MAGNITUDE + 1, 0)
    ]
    second, zeros = imaginary[entries.col], pt.zeros(len(form))
    current_real = zeros[entries.row].inc(entries.data.real * first - entries.data.imag * second)
    current_imaginary = zeros[entries.row].inc(
        entries.data.real * second + entries.data.imag * first
    )
    own_node = equations.node
    power = (
        real[own_node] * current_real
        + imaginary[own_node] * current_imaginary
        + shunt * magnitude[own_node] ** 2
    )
    current = pt.sqrt(current_real**2 + current_imaginary**2 + 1e-30)
    return pt.switch(
        form == POWER, power, pt.switch(form == CURRENT_MAGNITUDE, current, current_real)
    )


def _multiply_sparse(
    entries: sparse.coo_array, values: Array, vector: TensorVariable
) -> TensorVariable:
    return pt.zeros(entries.shape[0])[entries.row].inc(values * vector[entries.col])
