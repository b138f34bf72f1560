"""A change of state variables that keeps the gain matrix well conditioned.

A branch of admittance y adds terms of order y**2 to ``G = H' W H``. For a near-zero impedance they
absorb, in floating point, all information about the common voltage of its two buses. With
``x = T u``, where u holds that common voltage and the difference across the branch, only the
difference has the large terms. The transformation is exact, so it changes only round-off error.
"""

import numpy as np
from scipy import sparse

from hellingerpm.grid.networks.circuit import Circuit
from hellingerpm.numerics.compilation import Array

# A branch is transformed if its admittance exceeds the typical one by this ratio. The others then
# raise the condition number of G by at most its square, 1e6.
_ADMITTANCE_RATIO = 1e3
# In per unit. Bounds the typical admittance where nearly all branches have a low impedance.
_MAX_TYPICAL_ADMITTANCE = 1e3


def build_state_basis(circuit: Circuit, free: Array) -> sparse.csr_array | None:
    """Return T for the states in the mask `free`, or None if no branch has a low impedance.

    Kruskal's algorithm merges the nodes in order of decreasing admittance. Each merge gives one
    column: the indicator of the absorbed cluster, divided by the branch's relative admittance.
    Each final cluster gives one more. Magnitudes are weighted by the tap ratios within a cluster.
    """
    branches, node_count = circuit.branches, circuit.node_count
    candidates = np.flatnonzero(branches.in_service & (branches.ends < node_count).all(axis=1))
    if not candidates.size:
        return None
    admittance = 1 / np.abs(branches.impedance[candidates, 0])
    admittance /= min(np.quantile(admittance, 0.1, method="lower"), _MAX_TYPICAL_ADMITTANCE)
    order = np.argsort(-admittance, kind="stable")[: np.sum(admittance > _ADMITTANCE_RATIO)]
    if not order.size:
        return None

    root, tap_factor = np.arange(node_count), np.ones(node_count)
    clusters = {node: [node] for node in range(node_count)}
    references = set(circuit.references.tolist())
    entries: list[tuple[int, int, float, float]] = []
    for branch, relative_admittance in zip(candidates[order], admittance[order]):
        from_node, to_node = branches.ends[branch]
        if root[from_node] == root[to_node]:
            continue
        # A reference node stays a root. Otherwise union by size bounds T's rows at log2(n) entries.
        absorbed, kept = sorted(
            root[[from_node, to_node]], key=lambda node: (node in references, len(clusters[node]))
        )
        members = clusters.pop(absorbed)
        mismatch = tap_factor[from_node] / branches.ratio[branch] / tap_factor[to_node]
        tap_factor[members] *= mismatch if absorbed == root[to_node] else 1 / mismatch
        entries += [(node, absorbed, 1 / relative_admittance, tap_factor[node]) for node in members]
        root[members] = kept
        clusters[kept] += members
    entries += zip(range(node_count), root, np.ones(node_count), tap_factor)

    rows, columns, scales, factors = map(np.array, zip(*entries))
    states_per_node = len(free) // node_count
    rows, columns = (
        np.add.outer(nodes * states_per_node, range(states_per_node)).ravel()
        for nodes in (rows, columns)
    )
    values = np.column_stack([scales, scales * factors])[:, :states_per_node].ravel()
    keep = (free[rows] & free[columns]) | (rows == columns)
    return sparse.csr_array((values[keep], (rows[keep], columns[keep])), (len(free), len(free)))
