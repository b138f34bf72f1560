"""The small-sample behavior of the pooled fit on normal data."""

import numpy as np
import pytest

import hellingerpm as hpm


@pytest.mark.parametrize(
    ("row_count", "column_count", "min_efficiency"), [(20, 2, 0.955), (50, 3, 0.97), (200, 5, 0.98)]
)
def test_the_scale_is_unbiased_and_the_coefficients_efficient(
    row_count, column_count, min_efficiency
):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, column_count - 1))]
    model = hpm.Model.from_arrays(X, rng.normal(size=row_count), dispersion_formula="~ 1")
    # One seed gives both methods the same standardized errors.
    log_scales, errors = [], []
    for fit in model.fit(), model.fit("mle"):
        draws = fit.solution.refit_simulated("parametric", np.random.default_rng(1), 2000)
        *coefficients, scale = fit.solution.values
        log_scales.append(np.nanmean(np.log(draws[:, -1] / scale)))
        errors.append(np.nanmean(((draws[:, :-1] - coefficients) / scale) ** 2))
    assert abs(log_scales[0] - log_scales[1]) < 0.05 / np.sqrt(row_count)
    assert errors[1] / errors[0] > min_efficiency
