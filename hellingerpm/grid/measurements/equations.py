"""The measurement function h(x) of the model z = h(x) + e, and its Jacobian H."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from hellingerpm.grid.linalg.gain import GainMatrix, allocate_gain_matrix
from hellingerpm.numerics.compilation import Array, jit

# With c the row's coefficients, U the node phasors and a the row's own node:
POWER = 0  # Re(U_a conj(c . U)); reactive power has c times 1j
CURRENT_MAGNITUDE = 1  # |c . U|
VOLTAGE_MAGNITUDE = 2  # c . |U|
LINEAR = 3  # c . angles: an angle, or any row of the DC model

# Weighted residuals are clipped here, so that fill values such as 1e300 do not overflow.
MAX_RESIDUAL = 1e12


@dataclass(frozen=True, eq=False)
class MeasurementEquations:
    """Readings and their model, one to a row, in the meters' units.

    The state holds each node's angle in radians, followed in the AC model by its magnitude.

    Attributes
    ----------
    coefficients
        Complex, of shape (rows, nodes), with sorted indices.
    form, node, offset
        Each row's formula, its own node, and a constant to add.
    shunt
        What the shunt at an injection meter's bus would add to its reading at 1 per unit.
    shunt_fraction
        1 if injection meters see the shunts as part of the network, 0 if as part of the load.
    angle_rows
        The rows that read an angle in degrees.
    states_per_node
        States per node: 1 for DC, 2 for AC.
    flat_start, free
        The flat start, and which of its entries are estimated.
    basis
        The change of variables for the gain matrix, from `build_state_basis`.
    """

    coefficients: sparse.csr_array
    form: Array
    node: Array
    offset: Array
    shunt: Array
    angle_rows: Array
    reading: Array
    sigma: Array
    states_per_node: int
    flat_start: Array
    free: Array
    basis: sparse.csr_array | None
    shunt_fraction: float = 1.0

    @cached_property
    def pattern(self) -> tuple[Array, Array]:
        """The Jacobian's row pointers and columns, which are independent of the state."""
        columns = self.coefficients.indices[:, None] * self.states_per_node + np.arange(
            self.states_per_node
        )
        pointers = self.coefficients.indptr * self.states_per_node
        return pointers.astype(np.int64), columns.ravel().astype(np.int64)

    @cached_property
    def rows_by_node(self) -> tuple[Array, Array]:
        """The CSC pattern of `coefficients`: pointers to the rows that involve each node."""
        by_node = self.coefficients.tocsc()
        return by_node.indptr.astype(np.int64), by_node.indices.astype(np.int64)

    @cached_property
    def adjacent_nodes(self) -> tuple[Array, Array]:
        """The pairs of nodes whose angle difference enters a row."""
        own_node = np.repeat(self.node, np.diff(self.coefficients.indptr))
        node_count = self.coefficients.shape[1]
        pairs = sparse.csr_array(
            (np.ones(len(own_node)), (own_node, self.coefficients.indices)),
            (node_count, node_count),
        )
        return pairs.nonzero()

    @cached_property
    def roundoff_step_norm(self) -> float:
        """The norm, in standard errors, of a step that is due to round-off error alone."""
        return float(np.finfo(float).eps * np.linalg.norm(self._coefficient_norms / self.sigma))

    @cached_property
    def out_of_range(self) -> Array:
        """A mask of the readings outside the range of h(x), such as fill values."""
        max_reading = (
            2 if self.states_per_node == 2 else 1e6
        ) * self._coefficient_norms + 4 * np.abs(self.shunt)
        max_reading[self.angle_rows] += 360
        negative = (self.form == CURRENT_MAGNITUDE) & (self.reading < -5 * self.sigma)
        return negative | (np.abs(self.reading - self.offset) > max_reading + 10 * self.sigma)

    @cached_property
    def clipped_readings(self) -> Array:
        """The readings, with slightly negative currents set to zero to keep the loss smooth."""
        slightly_negative = (
            (self.form == CURRENT_MAGNITUDE) & (self.reading < 0) & ~self.out_of_range
        )
        return np.where(slightly_negative, 0.0, self.reading)

    @cached_property
    def _coefficient_norms(self) -> Array:
        return abs(self.coefficients).sum(axis=1)

    def replace_values(self, **changes: Any) -> Self:
        """Return a copy that differs only in `reading`, `sigma` or `shunt_fraction`."""
        other = replace(self, **changes)
        vars(other).update(
            pattern=self.pattern,
            adjacent_nodes=self.adjacent_nodes,
            _coefficient_norms=self._coefficient_norms,
        )
        return other

    def allocate_gain(self) -> GainMatrix:
        """Return an unfactorized gain matrix with the sparsity pattern of these equations."""
        return allocate_gain_matrix(*self.pattern, len(self.flat_start), self.basis)

    def predict(self, state: Array) -> Array:
        """Return h(state)."""
        return self._evaluate_model(state, np.empty(0))

    def compute_residuals(self, state: Array) -> Array:
        """Return the weighted residuals ``(z - h(state)) / sigma``."""
        return self._standardize_residuals(self.predict(state))

    def compute_residuals_and_derivatives(self, state: Array) -> tuple[Array, Array]:
        """Return the weighted residuals, and the stored entries of ``H / sigma``."""
        derivatives = np.zeros(len(self.pattern[1]))
        return self._standardize_residuals(self._evaluate_model(state, derivatives)), derivatives

    def linearize(self, state: Array) -> tuple[Array, sparse.csr_array]:
        """Return the weighted residuals, and ``H / sigma`` as a sparse matrix."""
        compute_residuals, derivatives = self.compute_residuals_and_derivatives(state)
        shape = (len(compute_residuals), len(state))
        return compute_residuals, sparse.csr_array((derivatives, *self.pattern[::-1]), shape)

    def compute_current_curvature(self, state: Array, counts: Array) -> tuple[Array, Array] | None:
        """Return rows and weights of the Hessian term of the currents that ``H' W H`` omits.

        The second derivative of ``|I|`` perpendicular to I is ``1 / |I|``. Returns None if there
        is no current measurement.
        """
        if not (currents := self.form == CURRENT_MAGNITUDE).any():
            return None
        magnitudes, derivatives = self.predict(state), np.zeros(len(self.pattern[1]))
        self._evaluate_model(state, derivatives, 1j)
        excess = currents * counts * np.maximum(magnitudes - self.clipped_readings, 0.0)
        return derivatives, excess / np.maximum(magnitudes, 1e-300)

    def multiply_transposed_jacobian(self, derivatives: Array, vector: Array) -> Array:
        """Return ``jacobian.T @ vector`` from the Jacobian's entries, without building it."""
        pointers, columns = self.pattern
        return np.bincount(
            columns, derivatives * vector.repeat(np.diff(pointers)), len(self.flat_start)
        )

    def _evaluate_model(
        self, state: Array, derivatives: Array, rotation: complex = 1 + 0j
    ) -> Array:
        angle = np.ascontiguousarray(state[:: self.states_per_node])
        magnitude = (
            np.ascontiguousarray(state[1::2]) if self.states_per_node == 2 else np.ones_like(angle)
        )
        values = _evaluate_rows(
            *self.pattern, self.coefficients.data, self.form, self.node, self.sigma,
            self.shunt_fraction * self.shunt, self.free, self.states_per_node, angle, magnitude,
            derivatives, rotation,
        )  # fmt: skip
        return values + self.offset

    def _standardize_residuals(self, predicted: Array) -> Array:
        difference = self.clipped_readings - predicted
        limit = MAX_RESIDUAL * self.sigma
        difference = np.clip(difference, -limit, limit, out=difference)
        if self.angle_rows.size:
            difference[self.angle_rows] -= 360 * np.round(difference[self.angle_rows] / 360)
        return difference / self.sigma


@jit
def _evaluate_rows(
    pointers: Array,
    columns: Array,
    coefficients: Array,
    form: Array,
    node: Array,
    sigma: Array,
    shunt: Array,
    free: Array,
    states_per_node: int,
    angle: Array,
    magnitude: Array,
    derivatives: Array,
    rotation: complex,
) -> Array:
    """Return h(x). Unless `derivatives` is empty, fill it with the entries of ``H / sigma``.

    With ``rotation=1j``, each current is differentiated perpendicular to its phasor.
    """
    unit_phasor = np.exp(1j * angle)
    phasor = magnitude * unit_phasor
    values = np.zeros(len(form))
    shift = states_per_node - 1
    for row in range(len(form)):
        start, stop, own_node = pointers[row], pointers[row + 1], node[row]
        if start == stop:
            values[row] = shunt[row] * magnitude[own_node] ** 2
            continue
        if form[row] >= VOLTAGE_MAGNITUDE:
            source, component = (magnitude, 1) if form[row] == VOLTAGE_MAGNITUDE else (angle, 0)
            for entry in range(start, stop, states_per_node):
                coefficient = coefficients[entry >> shift].real
                values[row] += coefficient * source[columns[entry] >> shift]
                if len(derivatives):
                    derivatives[entry + component] = (
                        coefficient * free[columns[entry] + component] / sigma[row]
                    )
            values[row] += shunt[row]
            continue

        current = 0j
        for entry in range(start, stop, 2):
            current += coefficients[entry >> 1] * phasor[columns[entry] >> 1]
        # Both forms are Re(multiplier * conj(current)).
        multiplier = (
            phasor[own_node]
            if form[row] == POWER
            else current * (rotation / max(abs(current), 1e-300))
        )
        values[row] = (multiplier * np.conj(current)).real + shunt[row] * magnitude[own_node] ** 2
        if not len(derivatives):
            continue
        own_entry, angle_derivative_sum = start, 0.0
        for entry in range(start, stop, 2):
            other = columns[entry] >> 1
            term = multiplier * np.conj(coefficients[entry >> 1] * unit_phasor[other])
            derivatives[entry + 1] = term.real
            if other == own_node:
                own_entry = entry
            else:
                derivatives[entry] = term.imag * magnitude[other]
                angle_derivative_sum += derivatives[entry]
        # h(x) is invariant to a common rotation, so the angle derivatives sum to zero.
        derivatives[own_entry] -= angle_derivative_sum
        if form[row] == POWER:
            power_per_volt = (unit_phasor[own_node] * np.conj(current)).real
            derivatives[own_entry + 1] += power_per_volt + 2 * shunt[row] * magnitude[own_node]
        for entry in range(start, stop):
            derivatives[entry] *= free[columns[entry]] / sigma[row]
    return values
