import pymc as pm
import pytest
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.model.fgraph import model_from_fgraph

from hellingerpm.internals import pymc_api


@pytest.mark.parametrize("distribution", [pm.Normal, pm.Gamma, pm.Beta])
def test_default_transform_is_the_one_that_a_model_assigns(distribution):
    with pm.Model() as model:
        variable = distribution("x", 1, 2)
    assert pymc_api.get_default_transform(variable) is model.rvs_to_transforms[variable]


def test_lkj_cholesky_cov_is_recognized_and_named():
    packed = pm.LKJCholeskyCov.dist(n=2, eta=1, sd_dist=pm.HalfNormal.dist(), compute_corr=False)
    assert pymc_api.is_lkj_cholesky_cov(packed)
    assert not pymc_api.is_lkj_cholesky_cov(pm.Normal.dist())
    assert pymc_api.get_distribution_name(packed) == "lkjcholeskycov"
    assert pymc_api.get_distribution_name(pm.HalfNormal.dist()) == "HalfNormal"


def test_registered_logp_and_name_are_used():
    class Shifted(SymbolicRandomVariable):
        extended_signature = "()->()"

    pymc_api.set_distribution_name(Shifted, "Shifted")
    pymc_api.register_logp(Shifted, lambda value, dist: pm.logp(dist, value) + 1)
    normal = pm.Normal.dist()
    inner = normal.type()
    variable = Shifted(inputs=[inner], outputs=[inner.copy()])(normal)
    difference = pm.logp(variable, 0.3) - pm.logp(normal, 0.3)
    assert difference.eval(mode="FAST_COMPILE") == pytest.approx(1)
    assert pymc_api.get_distribution_name(variable) == "Shifted"


@pytest.mark.filterwarnings("error")
def test_model_graph_omits_initial_values_and_excluded_potentials():
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        x = pm.Normal("f_rotated_", initval=[1.0, 2.0], dims="site")
        excluded, _ = pm.Potential("excluded", x.sum()), pm.Potential("kept", x[0])
    copy = model_from_fgraph(pymc_api.build_model_graph(model, {excluded}))
    assert set(copy.named_vars) == {"f_rotated_", "kept"} and copy.coords == model.coords
    assert len(model.potentials) == 2 and model.rvs_to_initial_values[x] is not None


def test_only_exempt_potentials_pass_predictive_sampling_silently(recwarn):
    options = {"draws": 1, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    with pm.Model() as model, pm.Model("nested"):
        x = pm.Normal("x")
        pymc_api.exempt_from_predictive_warning(model, pm.Potential("exempt", x))
        pm.sample_prior_predictive(model=model, **options)
        assert not [w for w in recwarn if "Potentials" in str(w.message)]
        pm.Potential("ordinary", -x)
    assert len(model.potentials) == 2
    with pytest.warns(UserWarning, match="Potentials"):
        pm.sample_prior_predictive(model=model, **options)


def test_a_copyable_initval_starts_chains_and_allows_copies():
    with pm.Model() as model:
        pymc_api.set_copyable_initval(model, pm.Normal("x"), 3.0)
    assert model.initial_point()["x"] == 3
    assert list(model.copy().named_vars) == ["x"]
