"""The choice between the flat and the hierarchical fit."""

import numpy as np

from hellingerpm.estimation.options import HellingerOptions
from hellingerpm.pymc_models.fitting.parsed_model import ParsedModel
from hellingerpm.pymc_models.fitting.solution import ModelSolution
from hellingerpm.pymc_models.flat.fit import fit_flat_model
from hellingerpm.pymc_models.hierarchical.fit import fit_hierarchical_model


def fit_model(
    parsed: ParsedModel, options: HellingerOptions, is_robust: bool = True, use_priors: bool = True
) -> ModelSolution:
    """Fit with Hellinger weights if `is_robust`. A hierarchical model always uses its priors."""
    with np.errstate(all="ignore"):
        solution: ModelSolution
        if parsed.parameters.marginalized:
            solution = fit_hierarchical_model(parsed, options, is_robust)
        else:
            solution = fit_flat_model(parsed, options, is_robust, use_priors)
        solution.converged &= solution.exact_fit or _has_finite_intervals(solution)
    return solution


def _has_finite_intervals(solution: ModelSolution) -> bool:
    """Return whether every coordinate has a finite upper bound, two standard errors out.

    The information in a divergent logarithm vanishes, so its steps pass the convergence test.
    """
    bounds = solution.theta[0] + 2 * np.sqrt(solution.compute_coordinate_variances())
    is_logarithm = solution.parsed.parameters.links == "log"
    return bool(np.isfinite(np.where(is_logarithm, np.exp(bounds), bounds)).all())
