"""Models from bambi."""

import numpy as np
import pytest

import hellingerpm as hpm

bambi = pytest.importorskip("bambi")


@pytest.fixture
def data():
    table = hpm.load_data("sleepstudy")
    table.loc[3, "Reaction"] = 1e6
    return table


def test_bambi_predicts_from_the_draws(data):
    source = bambi.Model("Reaction ~ Days + (1 | Subject)", data)
    description = str(source)
    model = hpm.Model.from_bambi(source)
    assert str(source) == description and not source.built
    tree = model.sample(200, 2, random_seed=0, progressbar=False)
    expected = hpm.Model("Reaction ~ Days + (1 | Subject)", data).fit()
    means = source.predict(tree, inplace=False)["posterior"]["mu"].mean(("chain", "draw"))
    assert np.abs(means.values - expected.fitted.values).mean() < 4
    # The fill value makes bambi's own prior about 65,000 wide.
    prior = model.sample_prior_predictive(50, random_seed=0)["prior"]
    assert prior["Days"].std() < 100


def test_backend_model_is_refused(data):
    source = bambi.Model("Reaction ~ Days", data)
    source.build()
    with pytest.raises(ValueError, match="Model.from_bambi"):
        hpm.Model.from_pymc(source.backend.model)
    with pytest.raises(TypeError, match="bambi.Model"):
        hpm.Model.from_bambi(source.backend.model)
