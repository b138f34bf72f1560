"""Steepest ascent, the natural gradient and Newton's method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hellingerpm as hpm

rng = np.random.default_rng(11)
# The predictors have correlations of 0.9.
X = np.c_[np.ones(200), 0.9**0.5 * rng.normal(size=(200, 1)) + 0.1**0.5 * rng.normal(size=(200, 3))]
Y = X.sum(axis=1) + rng.normal(size=200) + 15 * (np.arange(200) < 20)
REGRESSIONS = {
    "pooled": (hpm.Model.from_arrays(X, Y), {}),
    "precise": (hpm.Model.from_arrays(X, Y + 1e4 * X[:, 1]), {}),
    "far start": (hpm.Model.from_arrays(X, Y), {"start": [0, 1, 0, 1, 3]}),
    "pointwise": (hpm.Model.from_arrays(X, Y, sigma=1), {}),
    "orthogonal": (hpm.Model.from_arrays(X, Y), {"method": "hellinger_tls", "variance_ratio": 50}),
}
CASES = REGRESSIONS | {"marginal": (hpm.Model.from_sample(Y), {"start": [3, 2]})}


@pytest.mark.parametrize("name", CASES)
def test_optimizers_agree_and_record_their_history(name):
    model, options = CASES[name]
    natural, steepest, newton = fits = [
        model.fit(optimizer=optimizer, **options) for optimizer in ("natural", "steepest", "newton")
    ]
    for fit in fits:
        assert fit.converged
        assert_allclose(fit.params.to_dataarray(), natural.params.to_dataarray(), atol=1e-5)
        assert fit.history.sizes["step"] == fit.n_iter + 1
        assert fit.history.step_length[0] > 1e3 * fit.history.step_length[-1]
        for key, value in fit.params.items():
            assert_allclose(fit.history[key][-1], value)
    assert newton.n_iter <= natural.n_iter
    if name in REGRESSIONS:
        assert 3 * natural.n_iter <= steepest.n_iter


@pytest.mark.parametrize("name", ["pooled", "precise", "pointwise", "marginal"])
def test_iteration_count_is_inversely_proportional_to_step_size(name):
    model, options = CASES[name]
    large_step, small_step = (
        model.fit(optimizer="steepest", step_size=s, **options) for s in (0.5, 0.25)
    )
    assert_allclose(
        small_step.params.to_dataarray(), model.fit(**options).params.to_dataarray(), atol=1e-5
    )
    assert 1.7 < small_step.n_iter / large_step.n_iter < 2.5


def test_an_excessive_step_size_reports_nonconvergence():
    with pytest.warns(hpm.ConvergenceWarning):
        fit = CASES["pooled"][0].fit(optimizer="steepest", step_size=5, max_iter=300)
    assert not fit.converged
