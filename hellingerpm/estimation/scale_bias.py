"""The finite-sample bias of a dispersion in the pooled fit, by quadrature at the normal model."""

from math import erfc, exp, lgamma, log, pi, sqrt

from hellingerpm.estimation.pooled_density import compute_predictive_excess
from hellingerpm.numerics.compilation import jit

# The midpoint rule covers residuals from 0 to 6, where the integrands are negligible.
_NODE_SPACING, _NODE_COUNT = 0.25, 24
# The step of the forward differences in a log variance and a log scale.
_DIFFERENCE_STEP = 0.02
# At the normal, m times the variance of the log M-scale minus that of the log standard deviation.
_M_SCALE_EXCESS_VARIANCE = 0.5 / 0.539 - 0.5
# The M-scale's target falls by p / 2, and its derivative by the log scale is 0.4 m.
_M_SCALE_FREEDOM_SLOPE = 0.5 / 0.4


@jit
def _compute_mean_score(
    row_count: float,
    degrees_of_freedom: float,
    bandwidth: float,
    log_variance: float,
    log_model_scale: float,
) -> float:
    """Return E[w (z² - 1)] / E[w], for residuals z of this variance and a model of this scale.

    In units of a kernel's peak, the density estimate at a row is 1 for the row itself, plus the
    others' kernels. That sum is approximated by a gamma variable with the same two moments.
    """
    variance = exp(log_variance)
    data_variance, model_variance = variance + bandwidth**2, exp(2 * log_model_scale) + bandwidth**2
    score_sum = weight_sum = 0.0
    for index in range(_NODE_COUNT):
        z = (index + 0.5) * _NODE_SPACING
        others = (
            (row_count - 1) * bandwidth * exp(-(z**2) / (2 * data_variance)) / sqrt(data_variance)
        )
        shape = min(sqrt(2) * (1 + others) ** 2 / others, 1e6)
        inverse_root = sqrt(shape / (1 + others)) * exp(lgamma(shape - 0.5) - lgamma(shape))
        model = exp(-(z**2) / (2 * model_variance)) / sqrt(2 * pi * model_variance)
        model += compute_predictive_excess(z, degrees_of_freedom, bandwidth) / (1 + others)
        weight = sqrt(model) * inverse_root * exp(-(z**2) / (2 * variance))
        score_sum += weight * (z**2 - 1)
        weight_sum += weight
    return score_sum / weight_sum


@jit
def compute_log_variance_bias(row_count: float, parameter_count: float, bandwidth: float) -> float:
    """Return by how much the pooled fit's log variance falls short of that of maximum likelihood.

    Each row raises the density estimate at its own residual, which lowers the weights in the tails.
    The narrowed model lowers them further in samples whose M-scale is below the fitted scale.
    """
    freedom, step = max(row_count - parameter_count, 1.0), _DIFFERENCE_STEP
    row_count = max(row_count, 2.0)
    score = _compute_mean_score(row_count, freedom, bandwidth, 0.0, 0.0)
    variance_slope = (_compute_mean_score(row_count, freedom, bandwidth, step, 0.0) - score) / step
    model_slope = (score - _compute_mean_score(row_count, freedom, bandwidth, 0.0, -step)) / step
    bias = -score / variance_slope
    # The residuals' log M-scale is about normal, and the model narrows by its negative part.
    mean = bias / 2 + _M_SCALE_FREEDOM_SLOPE * log(row_count / freedom)
    sd = sqrt(_M_SCALE_EXCESS_VARIANCE / row_count)
    ratio = mean / sd
    narrowing = sd * exp(-(ratio**2) / 2) / sqrt(2 * pi) - mean * erfc(ratio / sqrt(2)) / 2
    bias += model_slope * narrowing / (variance_slope + model_slope / 2)
    # The log of a sample variance has the bias -1 / m, which maximum likelihood shares.
    return max(bias - 1 / row_count, 0.0)
