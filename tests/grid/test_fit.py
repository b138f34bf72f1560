"""Arguments, limits and serialization of `estimate`."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import hellingerpm as hpm
from hellingerpm.grid import estimate, from_branches, simulate


def test_fit_is_invariant_to_meter_order(small_case):
    meters = small_case.simulate_meters(bad_fraction=0.05).rename(index="m{}".format)
    shuffled = meters.sample(frac=1, random_state=0)
    before = shuffled.copy()
    fit, other = estimate(small_case.network, meters), estimate(small_case.network, shuffled)
    pd.testing.assert_frame_equal(shuffled, before)
    np.testing.assert_allclose(fit.params.to_dataarray(), other.params.to_dataarray(), atol=1e-7)
    assert other.outliers.sel(obs=meters.index).values.tolist() == meters["bad"].tolist()
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


def test_nonconvergence_is_reported(small_case):
    with pytest.warns(hpm.ConvergenceWarning):
        fit = estimate(
            small_case.network,
            small_case.simulate_meters(bad_fraction=0.1),
            method="mle",
            max_iter=1,
        )
    assert not fit.converged and fit.se["va_degree"].isnull().all()
    assert fit.predict()["mean_interval"].isnull().all()
    for use in (fit.bootstrap, fit.plot):
        with pytest.raises(ValueError, match="did not converge"):
            use()


def test_netcdf_round_trip_and_executor_reproducibility(tmp_path):
    branches = {"from_bus": ["Åre", "Åre", "B"], "to_bus": ["B", "C", "C"], "x": 0.1}
    network = from_branches(branches)
    meters = simulate(network, [1, 2, 0], np.ones(3), random_seed=0).rename(index="m{}".format)
    fit = estimate(network, meters)
    tree = fit.bootstrap(300, random_seed=1)
    for saved in (tree, fit.to_datatree()):
        saved.to_netcdf(tmp_path / "saved.nc")
        assert (loaded := xr.load_datatree(tmp_path / "saved.nc")).identical(saved)
    assert loaded["rows"]["verdict"].sel(obs="m3") == "good"
    assert not loaded["buses"]["ambiguous"].sel(bus="Åre")
    with ThreadPoolExecutor(1) as pool:
        copy = pickle.loads(pickle.dumps(fit))
        assert copy.bootstrap(300, random_seed=1, executor=pool).identical(tree)


@pytest.mark.containers
def test_invalid_branches_and_arguments_raise_errors(small_case):
    with pytest.raises(ValueError, match="Branches 0, 1, .* no impedance"):
        from_branches(small_case.branches.assign(r=0.0, x=0.0))
    with pytest.raises(ValueError, match="lacks the columns x"):
        from_branches(small_case.branches.drop(columns="x"))
    with pytest.raises(ValueError, match="reference"):
        from_branches(small_case.branches, reference=99)
    with pytest.raises(TypeError, match="net must be"):
        estimate(small_case.branches, small_case.simulate_meters())
    with pytest.raises(TypeError, match="meters must be a table"):
        estimate(small_case.network)
    with pytest.raises(TypeError, match="no option 'threshold'"):
        estimate(small_case.network, small_case.simulate_meters(), threshold=3)
    with pytest.raises(ValueError, match="model must be"):
        estimate(small_case.network, small_case.simulate_meters(), model="AC/DC")


@pytest.mark.containers
def test_size_limits_raise_errors(large_case):
    with pytest.raises(ValueError, match="at most 30 states"):
        estimate(large_case.network, large_case.simulate_meters(), method="lms")
    chain = from_branches({"from_bus": range(6600), "to_bus": range(1, 6601), "x": 0.1})
    meters = simulate(chain, np.zeros(6601), random_seed=0)
    with pytest.raises(ValueError, match="at most 6,500 states"):
        estimate(chain, meters, model="dc", method="l1")
    fit = estimate(chain, meters, model="dc")
    with pytest.raises(ValueError, match="limited to 300 buses"):
        fit.sample()
    with pytest.raises(ValueError, match="limited to 3,000 buses"):
        _ = fit.cov


@pytest.mark.parametrize("make_seed", [int, np.random.default_rng, np.random.RandomState])
def test_each_seed_type_is_reproducible(small_case, make_seed):
    fit = estimate(small_case.network, small_case.simulate_meters())

    def draw_values(tune):
        tree = fit.sample(4, 1, random_seed=make_seed(1), tune=tune, progressbar=False)
        return fit.predict_draws(tree, kind="response", random_seed=make_seed(2))

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert draw_values(None).equals(draw_values(200))
        assert np.isfinite(draw_values(0)).all()
    with pytest.raises(ValueError, match="tune must be"):
        fit.sample(tune=-1)
