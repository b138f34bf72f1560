"""Kernels that map a sampler's unconstrained coordinates to one factor's covariance and effects.

A standard deviation is ``unit * sinh(x)``. That is linear near zero, where its sign does not
matter, and exponential where the groups are well determined. A canonical partial correlation is
``tanh(x)``. The effects are standardized under their approximate conditional distribution.
"""

import numpy as np

from hellingerpm.numerics.compilation import Array, jit

# The step of the finite differences by the few coordinates of the covariance. Hamiltonian Monte
# Carlo needs only the log density to be exact.
_STEP = 1e-7


@jit
def build_covariance_root(
    coordinates: Array, units: Array, prior_scales: Array, shapes: Array
) -> tuple[Array, float]:
    """Return a lower triangular root of the covariance, and the log prior of the coordinates.

    The coordinates are in the order of the covariance's free entries, row by row.
    """
    root, log_prior, index = np.zeros(shapes.shape), 0.0, 0
    for i in range(units.size):
        remainder = 1.0
        for j in range(i):
            if shapes[i, j] > 0:
                root[i, j] = remainder * np.tanh(coordinates[index])
                remainder /= np.cosh(coordinates[index])
                log_prior -= 2 * shapes[i, j] * np.log(np.cosh(coordinates[index]))
                index += 1
        root[i, i], sd = remainder, units[i] * np.sinh(coordinates[index])
        for j in range(i + 1):
            root[i, j] *= sd
        log_prior += np.log(np.cosh(coordinates[index])) - (sd / prior_scales[i]) ** 2 / 2
        index += 1
    return root, log_prior


@jit
def transform_effects(
    root: Array,
    ratio: float,
    precisions: Array,
    shifts: Array,
    extras: Array,
    standard: Array,
    effect_gradients: Array,
    outputs: Array,
) -> tuple[float, float]:
    """Map standard coordinates to effects, and pull a gradient by the effects back.

    With ``b = L u`` and ``R R' = I + ratio * L' A L``, the map is
    ``u = inv(R') (standard + inv(R) L' c * ratio)``. `outputs` receives the effects; if it has
    length 3, also the gradients by `standard` and by `shifts`. Return the log prior of the effects
    with the log Jacobian, and the effects' inner product with `effect_gradients`.
    """
    size, log_density, product, determinant = len(root), 0.0, 0.0, 1.0
    own, factor = root.copy(), np.zeros(root.shape)
    spherical, pulled, was_extra = np.empty(size), np.empty(size), False
    for group in range(len(shifts)):
        has_extra = extras[group, 0, 0] > 0
        if has_extra or was_extra:
            _fill_group_root(root, extras[group], own)
        was_extra = has_extra
        for i in range(size):
            value = 0.0
            for a in range(i, size):
                value += ratio * own[a, i] * shifts[group, a]
            for j in range(i + 1):
                total = 0.0
                for a in range(i, size):
                    for b in range(j, size):
                        total += own[a, i] * precisions[group, a, b] * own[b, j]
                total *= ratio
                for k in range(j):
                    total -= factor[i, k] * factor[j, k]
                # The diagonal holds reciprocals.
                factor[i, j] = total * factor[j, j] if j < i else 1 / np.sqrt(1 + max(total, 0.0))
            for j in range(i):
                value -= factor[i, j] * spherical[j]
            spherical[i] = value * factor[i, i]
            determinant *= factor[i, i]
        if determinant < 1e-100:
            log_density, determinant = log_density + np.log(determinant), 1.0
        for i in range(size - 1, -1, -1):
            value = spherical[i] + standard[group, i]
            for j in range(i + 1, size):
                value -= factor[j, i] * spherical[j]
            spherical[i] = value * factor[i, i]
            log_density -= spherical[i] ** 2 / 2
        for i in range(size):
            value = 0.0
            for j in range(i + 1):
                value += own[i, j] * spherical[j]
            outputs[0, group, i] = value
            product += value * effect_gradients[group, i]
        if len(outputs) == 3:
            for i in range(size):
                value = -spherical[i]
                for a in range(i, size):
                    value += own[a, i] * effect_gradients[group, a]
                for j in range(i):
                    value -= factor[i, j] * pulled[j]
                outputs[1, group, i] = pulled[i] = value * factor[i, i]
            for i in range(size - 1, -1, -1):
                for j in range(i + 1, size):
                    pulled[i] -= factor[j, i] * pulled[j]
                pulled[i] *= factor[i, i]
            for i in range(size):
                value = 0.0
                for j in range(i + 1):
                    value += own[i, j] * pulled[j]
                outputs[2, group, i] = ratio * value
    return log_density + np.log(determinant), product


@jit
def _fill_group_root(root: Array, extra: Array, own: Array) -> None:
    """Write a lower triangular root of ``root @ root.T + extra`` into `own`."""
    for i in range(len(root)):
        for j in range(i + 1):
            if extra[0, 0] == 0:
                own[i, j] = root[i, j]
                continue
            total = extra[i, j]
            for k in range(j + 1):
                total += root[i, k] * root[j, k] - (own[i, k] * own[j, k] if k < j else 0.0)
            own[i, j] = total / own[j, j] if j < i else np.sqrt(max(total, 1e-300))


@jit
def differentiate_effects(
    coordinates: Array,
    units: Array,
    prior_scales: Array,
    shapes: Array,
    ratio: float,
    precisions: Array,
    shifts: Array,
    extras: Array,
    standard: Array,
    effect_gradients: Array,
    count: int,
) -> tuple[Array, Array, Array]:
    """Return the gradients of the factor's log prior plus ``effect_gradients @ effects``.

    The first is by the covariance's coordinates and, if `count` is one more than their number, by
    the log of `ratio`. The second holds the `outputs` of `transform_effects`. The third is the
    Jacobian of the flattened covariance by its coordinates.
    """
    size = units.size
    values, outputs = np.empty(count + 1), np.empty((3, len(shifts), size))
    jacobian = np.zeros((count + 1, size * size))
    for k in range(count + 1):
        moved = coordinates.copy()
        if k < moved.size:
            moved[k] += _STEP
        root, log_prior = build_covariance_root(moved, units, prior_scales, shapes)
        log_density, product = transform_effects(
            root, ratio * (1 + _STEP * (moved.size <= k < count)), precisions, shifts, extras,
            standard, effect_gradients, outputs if k == count else outputs[:1],
        )  # fmt: skip
        values[k] = log_prior + log_density + product
        for i in range(size):
            for j in range(size):
                for a in range(size):
                    jacobian[k, i * size + j] += root[i, a] * root[j, a]
    for k in range(count):
        values[k] = (values[k] - values[count]) / _STEP
        for entry in range(size * size):
            jacobian[k, entry] = (jacobian[k, entry] - jacobian[count, entry]) / _STEP
    return values[:count], outputs, jacobian[: coordinates.size]


@jit
def add_effects(codes: Array, columns: Array, effects: Array, eta: Array) -> None:
    """Add one factor's part of the predictor to `eta`."""
    for k in range(len(columns)):
        for row in range(codes.size):
            eta[row] += columns[k, row] * effects[codes[row], k]


@jit
def sum_by_group(codes: Array, columns: Array, values: Array, group_count: int) -> Array:
    """Return ``Z' values`` for one factor, of shape (groups, size)."""
    sums = np.zeros((group_count, len(columns)))
    for k in range(len(columns)):
        for row in range(codes.size):
            sums[codes[row], k] += columns[k, row] * values[row]
    return sums
