"""A Dask collection gives the fit of the same rows in memory."""

import os
import signal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import hellingerpm as hpm
from hellingerpm.partitioned.sampling import SAMPLE_SIZE

ROW_COUNT = 4 * SAMPLE_SIZE


@pytest.fixture(scope="module")
def data():
    """Rows with a rare level and missing values. The last 10% are bad leverage points."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=ROW_COUNT), rng.lognormal(size=ROW_COUNT)
    kind = rng.choice(["a", "b", "rare"], ROW_COUNT, p=[0.5, 0.4999, 0.0001])
    y = 1 + x + np.log(z) + (kind == "b") + rng.standard_t(5, ROW_COUNT)
    is_bad = np.arange(ROW_COUNT) >= 0.9 * ROW_COUNT
    x[rng.integers(ROW_COUNT, size=10)] = np.nan
    return pd.DataFrame({"x": x - 5 * is_bad, "z": z, "kind": kind, "y": y + 10 * is_bad})


def assert_fits_agree(fit, expected):
    table, expected_table = fit.table(), expected.table()
    assert fit.converged
    assert np.abs((table[0] - expected_table[0]) / expected_table[1]).max() < 0.1
    np.testing.assert_allclose(table[1], expected_table[1], rtol=0.02)


@pytest.mark.filterwarnings("ignore:Dropped 10 of")
def test_formula_equals_the_fit_in_memory_within_six_passes(data):
    reads, formula = [], "y ~ x + np.log(z) + kind"

    def read_partition(start, stop):
        reads.append(start)
        return data[start:stop]

    bounds = [0, 0, 1000, 150_000, 200_000, 360_000, ROW_COUNT]
    frame = dd.from_map(read_partition, bounds[:-1], bounds[1:], meta=data[:0])
    with pytest.warns(UserWarning, match="Dropped 10 of 400,000"):
        fit = hpm.Model(formula, frame).fit()
    expected = hpm.Model(formula, data).fit()
    assert_fits_agree(fit, expected)
    assert "399,990 in 6 partitions" in str(fit.summary())
    assert isinstance(fit.weights.data, da.Array) and reads.count(1000) <= 6
    weights, residuals = dask.compute(fit.weights.data, fit.residuals.data)
    assert (np.isnan(weights) == data.x.isna()).all()
    np.testing.assert_allclose(weights[data.x.notna()], expected.weights, atol=0.02)
    np.testing.assert_allclose(residuals[data.x.notna()], expected.residuals, atol=0.02)
    xr.testing.assert_allclose(fit.predict(data[:5]), expected.predict(data[:5]), atol=2e-3)


@pytest.mark.parametrize(("row_count", "step"), [(300, 0), (ROW_COUNT, 0), (ROW_COUNT, 1)])
def test_arrays_equal_the_fit_in_memory(row_count, step):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(row_count), rng.normal(size=(row_count, 2))]
    y = X.sum(axis=1) + rng.normal(size=row_count) + 6 * (rng.random(row_count) < 0.1)
    y = y.round() if step else y
    model = hpm.Model.from_arrays(da.from_array(X, (row_count // 3, 2)), da.from_array(y, 70_000))
    assert_fits_agree(model.fit(), hpm.Model.from_arrays(X, y).fit())


def test_fit_survives_the_loss_of_a_worker(data, dask_client, tmp_path):
    complete, marker, client_process_id = data.dropna(), tmp_path / "kill", os.getpid()
    dd.from_pandas(complete, npartitions=6).to_parquet(tmp_path / "data")

    def kill_own_worker_once(partition):
        try:
            marker.unlink()
        except FileNotFoundError:
            return partition
        assert os.getpid() != client_process_id
        return os.kill(os.getpid(), signal.SIGKILL)

    frame = dd.read_parquet(tmp_path / "data")
    frame = frame.map_partitions(kill_own_worker_once, meta=frame._meta)
    with dask.config.set(scheduler=dask_client):
        model = hpm.Model("y ~ x + np.log(z)", frame)
        marker.touch()
        assert_fits_agree(model.fit(), hpm.Model("y ~ x + np.log(z)", complete).fit())
    assert not marker.exists()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame: hpm.Model("y ~ z", frame, "poisson"), "no family but 'normal'"),
        (lambda frame: hpm.Model("y ~ z", frame, cluster="kind"), "takes no cluster"),
        (lambda frame: hpm.Model("y ~ I(z - z.mean())", frame), "depends on the other rows"),
        (lambda frame: hpm.Model("y ~ w", frame), "no column 'w'"),
        (lambda frame: hpm.Model("y ~ z", frame).fit("mm"), "call .compute"),
        (lambda frame: hpm.Model("y ~ z", frame).sample(), "call .compute"),
        (lambda frame: hpm.Model("y ~ z", frame).fit().bootstrap(), "call .compute"),
        (lambda frame: hpm.Model("y ~ z", frame).fit().compute_influence(), "call .compute"),
    ],
)
def test_unsupported_calls_are_refused(function, message, data):
    with pytest.raises(ValueError, match=message):
        function(dd.from_pandas(data[:500], npartitions=2))
