"""Skewed samples and values outside the support, through every constructor."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hellingerpm as hpm

PROBABILITIES = (np.arange(99) + 0.5) / 99
SAMPLES = {
    "gamma": stats.gamma.ppf(PROBABILITIES, 3, scale=2),
    "poisson": stats.poisson.ppf(PROBABILITIES, 6),
}


def build_sample(y, family):
    return hpm.Model.from_sample(y, family)


def build_formula(y, family):
    return hpm.Model("y ~ 1", {"y": y}, family)


def build_arrays(y, family):
    return hpm.Model.from_arrays(np.ones((y.size, 1)), y, family)


def build_pymc(y, family):
    with pm.Model() as model:
        mean = pt.exp(pm.Flat("log_mean"))
        if family == "gamma":
            alpha = pm.HalfFlat("alpha")
            pm.Gamma("y", alpha, alpha / mean, observed=y)
        else:
            pm.Poisson("y", mean, observed=y)
    return hpm.Model.from_pymc(model)


@pytest.mark.parametrize("build_model", [build_sample, build_formula, build_arrays, build_pymc])
class TestSupport:
    def test_skewed_sample_with_a_gross_value(self, build_model):
        fit = build_model(np.r_[SAMPLES["gamma"], 1e4], "gamma").fit()
        assert_allclose([fit.params["alpha"], fit.fitted[0]], [3, 6], rtol=0.1)
        assert fit.outliers.values.nonzero()[0].tolist() == [99]

    @pytest.mark.parametrize(("family", "value"), [("gamma", 0), ("gamma", -3), ("poisson", -2)])
    def test_value_outside_the_support(self, build_model, family, value):
        model = build_model(np.r_[SAMPLES[family], value], family)
        fit = model.fit()
        assert fit.outliers.values.nonzero()[0].tolist() == [99]
        assert_allclose(fit.fitted[0], 6, rtol=0.03)
        with pytest.raises(ValueError, match="99"):
            model.fit("mle")

    def test_majority_outside_the_support_is_refused(self, build_model):
        with pytest.raises(ValueError, match="(?i)most"):
            build_model(SAMPLES["gamma"] - 8, "gamma").fit()
