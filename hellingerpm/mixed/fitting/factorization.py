"""The factorization and the selected inverse of ``H = I + Z' W Z`` for the random effects.

Each row of Z has one entry in each of a few slots. The effects of the leading slots belong to a
chain of nested factors, so eliminating them creates no fill among them: they form the sparse head
of an LDL' factorization. The effects of crossed factors form a dense tail, which LAPACK factorizes.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dpotrs

from hellingerpm.numerics.compilation import Array, jit


@dataclass(frozen=True, eq=False)
class SparsityPattern:
    """The layout of one vector of entries: the head in compressed columns, then the square tail.

    Attributes
    ----------
    effect_indices
        The effect that each slot of each row multiplies, of shape (slots, rows).
    pointers, indices
        The compressed columns of the head's lower triangle. Each starts with its diagonal.
    positions
        The entry of each pair of slots ``a <= b`` for each row, of shape (pairs, rows).
    diagonal
        The entry of each effect's diagonal.
    """

    effect_indices: Array
    pointers: Array
    indices: Array
    positions: Array
    diagonal: Array
    tail_size: int

    @property
    def head_size(self) -> int:
        """The number of effects in the head."""
        return self.pointers.size - 1

    def get_tail(self, entries: Array) -> Array:
        """Return a Fortran-ordered view of the tail, which is stored in its lower triangle."""
        return entries[self.indices.size :].reshape(self.tail_size, self.tail_size).T

    def find_positions(self, effect_indices: Array, is_used: Array) -> tuple[Array, Array]:
        """Return `positions` for other rows, and whether all pairs that a row uses are stored."""
        effect_count = self.diagonal.size
        keys = (
            np.arange(self.head_size).repeat(np.diff(self.pointers)) * effect_count + self.indices
        )
        positions, is_stored = [], np.ones(effect_indices.shape[1], dtype=bool)
        for a, b in combinations_with_replacement(range(len(effect_indices)), 2):
            column, row = effect_indices[a], effect_indices[b]
            found = keys.searchsorted(key := column * effect_count + row).clip(max=keys.size - 1)
            in_head = column < self.head_size
            positions.append(np.where(in_head, found, self.diagonal[column] + row - column))
            is_stored &= ~(in_head & is_used[a] & is_used[b]) | (keys[found] == key)
        return np.array(positions, np.uint32), is_stored


def build_sparsity_pattern(
    effect_indices: Array, head_slot_count: int, head_size: int, effect_count: int
) -> SparsityPattern:
    """Lay out H. Within a row, `effect_indices` increase with the slot."""
    slot_count, row_count = effect_indices.shape
    tail_size = effect_count - head_size
    pairs = list(combinations_with_replacement(range(slot_count), 2))
    keys = [
        effect_indices[a].astype(np.int64) * effect_count + effect_indices[b]
        for a, b in pairs
        if a < head_slot_count
    ]
    distinct, head_positions = np.unique(np.concatenate(keys), return_inverse=True)
    positions = np.empty((len(pairs), row_count), np.uint32)
    positions[: len(keys)] = head_positions.reshape(len(keys), row_count)
    for pair, (a, b) in enumerate(pairs[len(keys) :], len(keys)):
        column, row = effect_indices[a] - head_size, effect_indices[b] - head_size
        positions[pair] = distinct.size + column * tail_size + row
    pointers = distinct.searchsorted(np.arange(head_size + 1) * effect_count)
    diagonal = np.concatenate(
        [pointers[:-1], distinct.size + np.arange(tail_size) * (tail_size + 1)]
    )
    return SparsityPattern(
        effect_indices, pointers, distinct % effect_count, positions, diagonal, tail_size
    )


@dataclass(frozen=True, eq=False)
class Factorization:
    """The unit triangle and pivots of the head, then the Cholesky factor of the tail."""

    pattern: SparsityPattern
    entries: Array

    def compute_log_determinant(self) -> float:
        """Return log det H."""
        logs = np.log(self.entries[self.pattern.diagonal])
        return float(logs.sum() + logs[self.pattern.head_size :].sum())

    def solve(self, right_sides: Array) -> Array:
        """Return ``inv(H) @ right_sides``, of shape (effects, columns)."""
        pattern, solution = self.pattern, right_sides.copy()
        _substitute_forward(pattern.pointers, pattern.indices, self.entries, solution)
        if pattern.tail_size:
            tail = solution[pattern.head_size :]
            tail[:] = dpotrs(pattern.get_tail(self.entries), tail, lower=1)[0]
        _substitute_backward(pattern.pointers, pattern.indices, self.entries, solution)
        return solution

    def compute_selected_inverse(self) -> Array:
        """Return the entries of inv(H) on the pattern, by Takahashi's recurrence."""
        pattern, inverse = self.pattern, self.entries.copy()
        if pattern.tail_size:
            dpotri(pattern.get_tail(inverse), lower=1, overwrite_c=1)
        _invert_head(pattern.pointers, pattern.indices, pattern.tail_size, self.entries, inverse)
        return inverse


def factorize_system(pattern: SparsityPattern, columns: Array, weights: Array) -> Factorization:
    """Factorize ``I + Z' W Z``, where `columns` holds the entries of Z by slot."""
    entries = np.zeros(pattern.indices.size + pattern.tail_size**2)
    entries[pattern.diagonal] = 1.0
    _add_cross_products(pattern.positions, columns, weights, entries)
    _factorize_head(pattern.pointers, pattern.indices, pattern.tail_size, entries)
    if pattern.tail_size and dpotrf(pattern.get_tail(entries), 1, 0, 1)[1]:
        entries[:] = np.nan
    return Factorization(pattern, entries)


@jit
def multiply_design(effect_indices: Array, columns: Array, effects: Array) -> Array:
    """Return ``(Z @ effects).T``, of shape (columns of `effects`, rows)."""
    products = np.zeros((effects.shape[1], columns.shape[1]))
    for k in range(len(products)):
        for slot in range(len(columns)):
            for row in range(columns.shape[1]):
                products[k, row] += columns[slot, row] * effects[effect_indices[slot, row], k]
    return products


@jit
def multiply_design_transpose(
    effect_indices: Array, columns: Array, values: Array, effect_count: int
) -> Array:
    """Return ``Z' @ values.T``, of shape (effects, rows of `values`)."""
    sums = np.zeros((effect_count, len(values)))
    for k in range(len(values)):
        for slot in range(len(columns)):
            for row in range(columns.shape[1]):
                sums[effect_indices[slot, row], k] += columns[slot, row] * values[k, row]
    return sums


@jit
def compute_quadratic_forms(positions: Array, columns: Array, inverse: Array) -> Array:
    """Return ``z' inv(H) z`` for each row z of Z, from the selected inverse."""
    forms, pair = np.zeros(columns.shape[1]), 0
    for a in range(len(columns)):
        for b in range(a, len(columns)):
            multiple = 1.0 if a == b else 2.0
            for row in range(forms.size):
                product = columns[a, row] * columns[b, row]
                forms[row] += multiple * product * inverse[positions[pair, row]]
            pair += 1
    return forms


@jit
def extract_diagonal_blocks(diagonal: Array, inverse: Array, size: int) -> Array:
    """Return the blocks of inv(H) of one factor, given the `diagonal` entries of its effects."""
    blocks = np.empty((diagonal.size // size, size, size))
    for group in range(len(blocks)):
        for a in range(size):
            for b in range(a, size):
                entry = inverse[diagonal[group * size + a] + b - a]
                blocks[group, a, b] = blocks[group, b, a] = entry
    return blocks


@jit
def _add_cross_products(positions: Array, columns: Array, weights: Array, entries: Array) -> None:
    pair = 0
    for a in range(len(columns)):
        for b in range(a, len(columns)):
            for row in range(weights.size):
                entries[positions[pair, row]] += weights[row] * columns[a, row] * columns[b, row]
            pair += 1


@jit
def _factorize_head(pointers: Array, indices: Array, tail_size: int, entries: Array) -> None:
    head_size = pointers.size - 1
    for column in range(head_size):
        start, stop = pointers[column], pointers[column + 1]
        # H - I is positive semidefinite, so a pivot below 1 is rounding error.
        entries[start] = pivot = max(entries[start], 1.0)
        for a in range(start + 1, stop):
            multiplier, later = entries[a] / pivot, indices[a]
            if later < head_size:
                target = pointers[later]
                for b in range(a, stop):
                    while indices[target] != indices[b]:
                        target += 1
                    entries[target] -= multiplier * entries[b]
            else:
                base = indices.size + (later - head_size) * tail_size - head_size
                for b in range(a, stop):
                    entries[base + indices[b]] -= multiplier * entries[b]
            entries[a] = multiplier


@jit
def _invert_head(
    pointers: Array, indices: Array, tail_size: int, entries: Array, inverse: Array
) -> None:
    head_size = pointers.size - 1
    for column in range(head_size - 1, -1, -1):
        start, stop = pointers[column], pointers[column + 1]
        inverse[start:stop] = 0.0
        for a in range(start + 1, stop):
            later = indices[a]
            target = pointers[min(later, head_size)]
            base = indices.size + (later - head_size) * tail_size - head_size
            for b in range(a, stop):
                if later < head_size:
                    while indices[target] != indices[b]:
                        target += 1
                else:
                    target = base + indices[b]
                inverse[a] -= inverse[target] * entries[b]
                if b > a:
                    inverse[b] -= inverse[target] * entries[a]
        total = 1.0 / entries[start]
        for a in range(start + 1, stop):
            total -= entries[a] * inverse[a]
        inverse[start] = total


@jit
def _substitute_forward(pointers: Array, indices: Array, entries: Array, vectors: Array) -> None:
    for column in range(pointers.size - 1):
        for k in range(vectors.shape[1]):
            value = vectors[column, k]
            for a in range(pointers[column] + 1, pointers[column + 1]):
                vectors[indices[a], k] -= entries[a] * value
            vectors[column, k] = value / entries[pointers[column]]


@jit
def _substitute_backward(pointers: Array, indices: Array, entries: Array, vectors: Array) -> None:
    for column in range(pointers.size - 2, -1, -1):
        for k in range(vectors.shape[1]):
            value = vectors[column, k]
            for a in range(pointers[column] + 1, pointers[column + 1]):
                value -= entries[a] * vectors[indices[a], k]
            vectors[column, k] = value
