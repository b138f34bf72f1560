"""The bus-branch model: terminal currents as sparse linear functions of node voltages."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import inv, spsolve

from hellingerpm.numerics.compilation import Array


class Branches(NamedTuple):
    """Pi models in per unit, each behind an ideal transformer at its first end.

    Attributes
    ----------
    ends, impedance, charging
        Shape (branches, 2): at each end the node, the series impedance seen from there, and the
        admittance to ground.
    ratio, shift
        The transformer's ratio, and its phase shift in radians.
    in_service
        Whether the branch is in service.
    """

    ends: Array
    impedance: Array
    charging: Array
    ratio: Array
    shift: Array
    in_service: Array


@dataclass(frozen=True, eq=False)
class Circuit:
    """Nodes and branches. Terminal ``2 * k + e`` is end `e` of branch `k`.

    Attributes
    ----------
    shunt
        The admittance to ground at each node. Nodes from `node_count` on are internal: star points
        and open line ends. Their injection is zero, so Kron reduction eliminates them.
    node_count
        The number of nodes whose voltage is a state.
    references, reference_angles
        The nodes whose angle is given, and those angles in radians.
    """

    branches: Branches
    shunt: Array
    node_count: int
    references: Array
    reference_angles: Array

    @property
    def terminal_nodes(self) -> Array:
        """The node of each terminal, or -1 where no current can flow."""
        nodes = self.branches.ends.ravel()
        return np.where(
            np.repeat(self.branches.in_service, 2) & (nodes < self.node_count), nodes, -1
        )

    def keep_first_references(self) -> Self:
        """Return the circuit with only the first reference node of each island."""
        if len(self.references) == 1:
            return self
        ends = self.branches.ends[self.branches.in_service].T.astype(np.int32)
        adjacency = sparse.csr_array((np.ones(ends.shape[1]), ends), (len(self.shunt),) * 2)
        islands = connected_components(adjacency, directed=False)[1][self.references]
        first = np.sort(np.unique(islands, return_index=True)[1])
        return replace(
            self, references=self.references[first], reference_angles=self.reference_angles[first]
        )

    def build_admittance_matrix(self) -> sparse.csr_array:
        """Return the matrix that gives each terminal's current from the node voltages."""
        _, impedance, charging, ratio, shift, in_service = self.branches
        series, tap = 1 / impedance[in_service], (ratio * np.exp(1j * shift))[in_service]
        self_admittance = series + charging[in_service]
        entries = [
            self_admittance[:, 0] / abs(tap) ** 2,
            -series[:, 0] / tap.conj(),
            -series[:, 1] / tap,
        ]
        matrix = self._stamp_branches(
            np.column_stack([*entries, self_admittance[:, 1]]), len(self.shunt)
        )
        return self._apply_kron_reduction(matrix, sparse.diags_array(self.shunt).tocsr())

    def build_susceptance_matrix(self) -> tuple[sparse.csr_array, Array]:
        """Return `matrix` and `offset` of the DC model's flows, ``matrix @ angles + offset``."""
        _, impedance, _, ratio, shift, in_service = self.branches
        reactance = (impedance[:, 0].imag * ratio)[in_service]
        if not reactance.all():
            raise ValueError("A branch has no reactance, so model='dc' does not apply.")
        nodes = len(self.shunt)
        matrix = self._stamp_branches(np.outer(1 / reactance, [1, -1, -1, 1]), nodes)
        offset = np.zeros((len(in_service), 2))
        offset[in_service] = np.outer(shift[in_service] / reactance, [-1, 1])
        # Append the offsets as a column, so that Kron reduction applies to them too.
        matrix = sparse.hstack([matrix, sparse.csr_array(offset.reshape(-1, 1))], format="csr")
        shunt_matrix = sparse.csr_array(
            (self.shunt.real, (np.arange(nodes), np.full(nodes, nodes))), (nodes, nodes + 1)
        )
        reduced = self._apply_kron_reduction(matrix, shunt_matrix)
        return reduced[:, :-1], reduced[:, [-1]].toarray().ravel()

    def compute_flat_start_angles(self) -> Array:
        """Return the flat-start angles: the reference angles propagated through phase shifts.

        Minimizes ``sum(|U_from * exp(-1j * shift) - U_to|**2 / |z|)`` over the phasors U, with a
        quadratic penalty that fixes the reference nodes.
        """
        ends, _, _, _, shift, in_service = self.branches
        angles = self.reference_angles
        if not shift[in_service].any() and np.ptp(angles) == 0:
            return np.full(self.node_count, angles[0])
        # Phasors make shifts of 330 and -30 degrees equivalent.
        branch_weights = abs(self.branches.impedance[in_service, 0]) ** -0.5
        entries = np.column_stack(
            [branch_weights * np.exp(-1j * shift[in_service]), -branch_weights]
        )
        rows = np.repeat(np.arange(len(entries)), 2)
        mismatch = sparse.csr_array(
            (entries.ravel(), (rows, ends[in_service].ravel())), (len(entries), len(self.shunt))
        )
        penalty, target = np.full(len(self.shunt), 1e-9), np.zeros(len(self.shunt), dtype=complex)
        penalty[self.references], target[self.references] = 1e9, 1e9 * np.exp(1j * angles)
        system = (mismatch.conj().T @ mismatch + sparse.diags_array(penalty)).tocsc()
        flat_start = np.angle(spsolve(system, target))[: self.node_count]
        flat_start[self.references] = angles
        return flat_start

    def _stamp_branches(self, entries: Array, column_count: int) -> sparse.csr_array:
        """Assemble the 2 by 2 block of each in-service branch from row-major `entries`."""
        ends, in_service = self.branches.ends, np.flatnonzero(self.branches.in_service)
        rows = 2 * in_service[:, None] + [0, 0, 1, 1]
        return sparse.csr_array(
            (entries.ravel(), (rows.ravel(), np.tile(ends[in_service], 2).ravel())),
            (ends.size, column_count),
        )

    def _apply_kron_reduction(
        self, matrix: sparse.csr_array, shunt_matrix: sparse.csr_array
    ) -> sparse.csr_array:
        """Remove the internal nodes' columns by Kirchhoff's current law (Kron reduction)."""
        nodes = self.branches.ends.ravel()
        kept = np.r_[: self.node_count, len(self.shunt) : matrix.shape[1]]
        internal_terminals = np.flatnonzero(
            np.repeat(self.branches.in_service, 2) & (nodes >= self.node_count)
        )
        if not internal_terminals.size:
            return matrix[:, kept]
        internal, internal_index = np.unique(nodes[internal_terminals], return_inverse=True)
        incidence = sparse.csr_array(
            (np.ones(internal_terminals.size), (internal_index, internal_terminals)),
            (internal.size, nodes.size),
        )
        nodal_matrix = incidence @ matrix + shunt_matrix[internal]
        # For a single node `inv` returns a dense vector.
        inverse = sparse.csr_array(
            inv(nodal_matrix[:, internal].tocsc()).reshape(internal.size, -1)
        )
        reduced = (matrix[:, kept] - matrix[:, internal] @ inverse @ nodal_matrix[:, kept]).tocoo()
        # Set cancellation residue to zero; otherwise it would count toward observability.
        scale = abs(matrix).sum(axis=1)[reduced.row]
        reduced.data[
            (abs(reduced.data) < 1e-13 * scale) | np.isin(reduced.row, internal_terminals)
        ] = 0
        reduced.eliminate_zeros()
        return reduced.tocsr()
