"""The contamination likelihood, which ranks the starts of a fit and finds masked clusters.

Each row has the density ``(1 - π(x)) [(1 - ε) f(y) + ε u] + π(x) q(y)``. The model is f. In a
transformed response, scattered outliers have the flat density u, and a cluster of outliers has
the fitted density q, a Student-t with two degrees of freedom. The gate π is zero, a constant, or
logistic in the predictors (a mixture of experts). Densities are computed relative to q₀, a fixed
t₂ as wide as the responses, and u is half of its peak.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hellingerpm.numerics.compilation import Array, as_kernel_input, jit
from hellingerpm.numerics.linalg import dot, factorize_cholesky, fill_gram, solve_cholesky

# The forms of the gate π.
NO_CLUSTER, CONSTANT_GATE, PREDICTOR_GATE = 0, 1, 2
# The fraction of outliers has an exponential prior with this rate: a mean of 7%.
FRACTION_PRIOR_RATE = 14.0
# The gate's slopes have a normal prior with sd 5 on whitened predictors, so that it can open
# within one standard deviation.
GATE_PRECISION = 1 / 25
# The normal prior of its intercept keeps it shut at the center of the predictors, where it would
# take the model's own improbable rows (benchmarks/glm_robustness.py).
GATE_INTERCEPT_MEAN, GATE_INTERCEPT_PRECISION = -8.0, 0.5
# The least scale of q₀, in widths of a discrete response's bounded cells. Among low counts a
# narrower q₀ is itself a plausible distribution of the inliers, and hides their overdispersion.
MIN_SCALE_IN_CELLS = 3.0
# The least scale of q as a fraction of that of q₀. Tied outliers would otherwise be a spike.
MIN_CLUSTER_SCALE = 0.15
# One row adds at most this many nats to a cluster's separation, so a few gross rows cannot
# speak for the rest.
MAX_ROW_SEPARATION = 2.0
# A cluster's variance is shrunk towards the other rows' as if by this many rows, since one or two
# rows are always compact.
PRIOR_ROWS = 2.0


class ResponseCells(NamedTuple):
    """The responses on a scale where outliers are roughly symmetric, such as the link's.

    Attributes
    ----------
    values
        The transformed responses.
    lower, upper
        The interval that a discrete response occupies, possibly infinite. Both equal `values`
        for a continuous response.
    log_jacobian
        The log derivative of the transform for a continuous response, and otherwise zero.
    """

    values: Array
    lower: Array
    upper: Array
    log_jacobian: Array


@dataclass(frozen=True, eq=False)
class ContaminationData:
    """What the contamination likelihood needs of the rows; see `build_contamination_data`.

    Attributes
    ----------
    cells
        The values and their lower and upper bounds, standardized by q₀: shape (3, rows).
    broad_density, log_broad_density
        q₀ of the standardized values, and the log of q₀ in the units of the model's density.
    features
        The gate's design, of shape (features, rows), whose first feature is constant.
    remote_prior
        The prior probability that a row is an outlier for the distance of its predictors alone.
    """

    counts: Array
    cells: Array
    broad_density: Array
    log_broad_density: Array
    features: Array
    remote_prior: Array


class MixtureState(NamedTuple):
    """A batch of contamination models, which `update_mixtures` changes in place.

    Attributes
    ----------
    gate_kinds
        `NO_CLUSTER`, `CONSTANT_GATE` or `PREDICTOR_GATE` for each model.
    parameters
        Shape (batch, 3 + features): ε, the location and scale of q, and the gate's coefficients.
    """

    gate_kinds: Array
    parameters: Array


class Responsibilities(NamedTuple):
    """Posterior probabilities of shape (batch, rows), and summaries of shape (batch,).

    Attributes
    ----------
    inlier, cluster, remote
        The probability that a row comes from f, from q, or from its `remote_prior`.
    discrepant
        `cluster` times ``1 - f / q`` where positive: without the rows that suit the model as well.
    log_posterior
        The contamination log-likelihood plus the log priors of ε and π.
    separation
        The mean of log(q / f) over the cluster's rows.
    """

    inlier: Array
    cluster: Array
    remote: Array
    discrepant: Array
    log_posterior: Array
    separation: Array


class ClusterLocation(NamedTuple):
    """A cluster, along the direction in which its predictors differ from the other rows'.

    Attributes
    ----------
    probabilities
        Each row's probability of lying in it, by normal discriminant analysis. Unlike the gate,
        this cannot leave out the few rows whose responses suit the model by chance.
    relative_width
        Its standard deviation divided by its distance from the other rows.
    """

    probabilities: Array
    relative_width: float


def build_contamination_data(
    cells: ResponseCells, counts: Array, features: Array, remote_prior: Array
) -> ContaminationData:
    """Center and scale q₀ on the middle 80% of the responses, or on all if those are equal."""
    values = cells.values.clip(-1e100, 1e100)
    order = np.argsort(values)
    ranks = np.cumsum(counts[order])
    low, high = values[order[np.searchsorted(ranks, ranks[-1] * np.array([0.1, 0.9]))]]
    center, scale = (low + high) / 2, float((high - low) or np.ptp(values) or 2.0) / 2
    with np.errstate(invalid="ignore"):
        widths = np.nan_to_num(cells.upper - cells.lower, posinf=0.0)
    mean_width = widths @ counts / max((widths > 0) @ counts, 1e-300)
    scale = max(scale, MIN_SCALE_IN_CELLS * mean_width)
    standardized = as_kernel_input(((np.array(cells[:3]) - center) / scale).clip(-1e50, 1e50))
    density = _compute_broad_density(standardized)
    is_point = standardized[1] == standardized[2]
    log_density = np.log(density) + is_point * (cells.log_jacobian - np.log(scale))
    return ContaminationData(counts, standardized, density, log_density, features, remote_prior)


def initialize_mixtures(data: ContaminationData, gate_kinds: Array) -> MixtureState:
    """Return models in which q equals q₀, a tenth of the rows are in a cluster and 1% scatter."""
    parameters = np.zeros((len(gate_kinds), 3 + len(data.features)))
    parameters[:, :4] = 0.01, 0.0, 1.0, np.log(0.1 / 0.9)
    return MixtureState(gate_kinds, parameters)


def compute_density_ratios(data: ContaminationData, logp: Array) -> Array:
    """Return f / q₀ of each row, kept finite and above zero."""
    return np.exp(np.fmin(np.fmax(logp - data.log_broad_density, -200.0), 200.0))


def update_mixtures(
    data: ContaminationData, state: MixtureState, logp: Array, step_count: int
) -> Responsibilities:
    """Take EM steps in each model's outlier parameters, given its rows' log densities under f."""
    ratios = compute_density_ratios(data, logp)
    probabilities, summaries = _update_mixtures(
        ratios, data.counts, data.cells, data.broad_density, data.features, data.remote_prior,
        state.gate_kinds, state.parameters, step_count,
    )  # fmt: skip
    return Responsibilities(*probabilities, *summaries)


def locate_cluster(data: ContaminationData, cluster: Array) -> ClusterLocation:
    """Describe where rows with the probabilities `cluster` lie among the predictors.

    They lie on one side of the other rows, or on both ends of one axis if that is more compact.
    """
    weights = np.array([cluster, 1 - cluster]) * data.counts + 1e-300
    sizes, predictors = weights.sum(axis=1, keepdims=True), data.features[1:-1]
    weights /= sizes
    predictors = predictors - (predictors @ weights[1])[:, None]
    axis = np.linalg.eigh(predictors * weights[0] @ predictors.T)[1][:, -1]
    locations = []
    for projections in ((predictors @ weights[0]) @ predictors, np.abs(axis @ predictors)):
        means = weights @ projections
        squares = (projections - means[:, None]) ** 2
        variances = np.vecdot(weights, squares)[:, None] + 1e-12
        variances[0] = (sizes[0] * variances[0] + PRIOR_ROWS * variances[1]) / (
            sizes[0] + PRIOR_ROWS
        )
        log_densities = np.log(sizes) - (np.log(variances) + squares / variances) / 2
        relative_width = float(np.sqrt(variances[0, 0]) / (abs(means[0] - means[1]) + 1e-100))
        locations.append(
            ClusterLocation(expit(log_densities[0] - log_densities[1]), relative_width)
        )
    return min(locations, key=lambda location: location.relative_width)


def seed_cluster(data: ContaminationData, targets: Array, parameters: Array) -> None:
    """Fit one model's q and gate, in place, to the cluster probabilities `targets`."""
    _seed_cluster(data.cells, data.features, data.counts, targets, parameters)


@jit
def _compute_t2_density(
    value: float, lower: float, upper: float, center: float, scale: float
) -> float:
    """Return the t₂ probability of an interval, or its density if the interval is a point."""
    standardized, width = (value - center) / scale, (upper - lower) / scale
    if width > 0.01 * (1.0 + abs(standardized)) and abs(standardized) < 1e4:
        low, high = (lower - center) / scale, (upper - center) / scale
        return (high / np.sqrt(2.0 + high * high) - low / np.sqrt(2.0 + low * low)) / 2
    base = 2.0 + standardized * standardized
    return (min(width, 1e4) if width > 0 else 1.0 / scale) / (base * np.sqrt(base))


@jit
def _compute_broad_density(cells: Array) -> Array:
    density = np.empty(cells.shape[1])
    for row in range(density.size):
        density[row] = _compute_t2_density(cells[0, row], cells[1, row], cells[2, row], 0.0, 1.0)
    return density


@jit
def _fill_gate(features: Array, coefficients: Array, gate: Array) -> None:
    if coefficients.size == 1:
        gate[:] = 1.0 / (1.0 + np.exp(-coefficients[0]))
        return
    gate[:] = 0.0
    for j in range(coefficients.size):
        for row in range(gate.size):
            gate[row] += coefficients[j] * features[j, row]
    for row in range(gate.size):
        gate[row] = 1.0 / (1.0 + np.exp(-min(max(gate[row], -30.0), 30.0)))


@jit
def _step_gate(
    features: Array, counts: Array, gate: Array, targets: Array, coefficients: Array
) -> None:
    """Take one Newton step towards `targets`, with the observed information (Louis, 1982)."""
    count, prior_rate = coefficients.size, FRACTION_PRIOR_RATE / counts.sum()
    residuals, curvature = np.empty(gate.size), np.empty(gate.size)
    for row in range(gate.size):
        complete, missing = gate[row] * (1 - gate[row]), targets[row] * (1 - targets[row])
        residual = targets[row] - gate[row]
        residuals[row] = counts[row] * (residual - prior_rate * complete)
        # The floors keep the matrix positive definite, and the step short far from the optimum.
        curvature[row] = counts[row] * max(
            complete - missing, complete / 8, residual * residual / 3
        )
    gram, step = np.empty((count, count)), np.empty(count)
    fill_gram(features[:count], curvature, gram, np.empty(512))
    for j in range(count):
        precision = GATE_PRECISION if j else GATE_INTERCEPT_PRECISION * (count > 1)
        deviation = coefficients[j] - (0.0 if j else GATE_INTERCEPT_MEAN)
        step[j] = dot(features[j], residuals) - precision * deviation
        gram[j, j] += precision + 0.01
    factorize_cholesky(gram)
    solve_cholesky(gram, step)
    shrinkage = max(np.sqrt(dot(step, step)) / 3, 1.0)
    for j in range(count):
        coefficients[j] += step[j] / shrinkage


@jit
def _seed_cluster(
    cells: Array, features: Array, counts: Array, targets: Array, parameters: Array
) -> None:
    gate = np.empty(counts.size)
    for _ in range(5):
        _step_cluster(cells, counts, targets, parameters)
        _fill_gate(features, parameters[3:], gate)
        _step_gate(features, counts, gate, targets, parameters[3:])


@jit
def _step_cluster(cells: Array, counts: Array, cluster: Array, parameters: Array) -> None:
    """Take one EM step in the location and scale of q."""
    total = weight_sum = shift = squares = 0.0
    center, inverse = parameters[1], 1.0 / parameters[2]
    for row in range(counts.size):
        deviation, count = cells[0, row] - center, counts[row] * cluster[row]
        # A wide interval is not downweighted as a point would be, or q would collapse onto the
        # commoner of two labels.
        resolution = max(parameters[2], min(cells[2, row] - cells[1, row], 2.0))
        weight, standardized = count / (2.0 + (deviation / resolution) ** 2), deviation * inverse
        total += count
        weight_sum += weight
        shift += weight * standardized
        squares += weight * standardized * standardized
    if total > 1e-6:
        shift /= weight_sum
        parameters[1] += parameters[2] * shift
        variance = max(squares / weight_sum - shift * shift, 0.0)
        parameters[2] = max(parameters[2] * np.sqrt(variance), MIN_CLUSTER_SCALE)


@jit
def _update_mixtures(
    all_ratios: Array,
    counts: Array,
    cells: Array,
    broad_density: Array,
    features: Array,
    remote_prior: Array,
    gate_kinds: Array,
    all_parameters: Array,
    step_count: int,
) -> tuple[Array, Array]:
    """Run `update_mixtures`, with every density divided by q₀."""
    batch_size, row_count = all_ratios.shape
    probabilities, summaries = np.zeros((4, batch_size, row_count)), np.zeros((2, batch_size))
    gate, cluster_ratios, mixed = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    size, flat_ratios = counts.sum(), np.empty(row_count)
    for row in range(row_count):
        base = 1.0 + cells[0, row] ** 2 / 2
        flat_ratios[row] = base * np.sqrt(base) / 2
    for index in range(batch_size):
        ratios, parameters, kind = all_ratios[index], all_parameters[index], gate_kinds[index]
        inlier, cluster = probabilities[0, index], probabilities[1, index]
        coefficients = parameters[3 : parameters.size if kind == PREDICTOR_GATE else 4]
        gate[:], cluster_ratios[:] = 0.0, 0.0
        for _ in range(step_count):
            if kind != NO_CLUSTER:
                _fill_gate(features, coefficients, gate)
                for row in range(row_count):
                    density = _compute_t2_density(
                        cells[0, row], cells[1, row], cells[2, row], parameters[1], parameters[2]
                    )
                    cluster_ratios[row] = density / broad_density[row]
            fraction, scattered_count = parameters[0], 0.0
            for row in range(row_count):
                ordinary = (1 - gate[row]) * (1 - remote_prior[row])
                model = ordinary * (1 - fraction) * ratios[row]
                scattered = ordinary * fraction * flat_ratios[row]
                clustered, remote = (
                    gate[row] * cluster_ratios[row],
                    (1 - gate[row]) * remote_prior[row],
                )
                mixed[row] = model + scattered + clustered + remote
                inlier[row], cluster[row] = model / mixed[row], clustered / mixed[row]
                probabilities[2, index, row] = remote / mixed[row]
                scattered_count += counts[row] * scattered / mixed[row]
            gated_count = dot(counts, gate)
            log_prior = -FRACTION_PRIOR_RATE * (fraction + gated_count / size)
            log_prior -= GATE_PRECISION / 2 * dot(coefficients[1:], coefficients[1:])
            if kind == PREDICTOR_GATE:
                log_prior -= (
                    GATE_INTERCEPT_PRECISION / 2 * (coefficients[0] - GATE_INTERCEPT_MEAN) ** 2
                )
            summaries[0, index] = log_prior
            # A tenth of a row keeps ε above zero, from where EM could not leave.
            parameters[0] = (scattered_count + 0.1) / (size - gated_count + FRACTION_PRIOR_RATE)
            parameters[0] = min(parameters[0], 0.5)
            if kind != NO_CLUSTER:
                _step_cluster(cells, counts, cluster, parameters)
                _step_gate(features, counts, gate, cluster, coefficients)
        separation = 0.0
        for row in range(row_count):
            summaries[0, index] += counts[row] * np.log(mixed[row])
            if cluster[row] > 1e-4:
                odds = cluster_ratios[row] / ratios[row]
                probabilities[3, index, row] = cluster[row] * max(1 - 1 / odds, 0.0)
                row_separation = min(np.log(odds), MAX_ROW_SEPARATION)
                separation += counts[row] * cluster[row] * row_separation
        summaries[1, index] = separation / (dot(counts, cluster) + 1e-300)
    return probabilities, summaries
