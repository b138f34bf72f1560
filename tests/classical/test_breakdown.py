"""Nine outliers among twenty points: the maximal breakdown point of an equivariant estimator."""

import numpy as np
import pytest

import hellingerpm as hpm

X = np.arange(1.0, 21)
LAYOUTS = {
    "leverage line": (np.r_[X[:11], 40 + X[:9]], np.r_[X[:11], 6 - X[:9]]),
    "piecewise linear": (X, np.r_[X[:11], 22 - X[11:]]),
    "cluster": (np.r_[X[:11], 100 + X[:9] / 9], np.r_[X[:11], np.zeros(9)]),
    "parallel": (X, X + 30 * ((X % 2 == 0) & (X < 20))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{"method": "hellinger"}, {"method": "lts"}, {"method": "lms", "quantile": 11}]
)
def test_the_line_of_the_majority_is_recovered(layout, options):
    (x, y), rng = LAYOUTS[layout], np.random.default_rng(0)
    for _ in range(5):
        fit = hpm.Model("y ~ x", {"x": x, "y": y + rng.normal(0, 0.1, 20)}).fit(**options)
        assert fit.params.coef[1] == pytest.approx(1, abs=0.05)
        assert (fit.outliers == (y != x)).all()
