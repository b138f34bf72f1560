"""The fit does not depend on the container type of the data."""

import copy
import io
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hellingerpm import Model

pytestmark = pytest.mark.containers

TABLES = {
    "nullable": lambda t: t.convert_dtypes(),
    "arrow": lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda t: t.astype(object),
    "unused level": lambda t: t.assign(g=pd.Categorical(t.g, ["none", "a", "b", "c"])),
    "small integers": lambda t: t.astype({"k": "uint8"}),
    "in the index": lambda t: t.set_index(["g", "date"]),
    "arrow table": pa.table,
    "polars": pl.from_pandas,
    "lazy polars": lambda t: pl.from_pandas(t).cast({"g": pl.Categorical, "date": pl.Date}).lazy(),
    "xarray": lambda t: t.set_index("date").to_xarray().assign(other=("depth", [1, 2])),
    "lists": lambda t: t.to_dict("list") | {"note": ["of another length"] * 2},
    "mixed dict": lambda t: dict(t.items()) | {"x": xr.DataArray(t.x.values), "k": pl.Series(t.k)},
    "records": lambda t: t.to_dict("records"),
    "structured": lambda t: t.to_records(),
}


def make_read_only(values):
    values = np.array(values)
    values.flags.writeable = False
    return values


ARRAYS = {
    "list": np.ndarray.tolist,
    "integer": lambda a: a.astype(np.int32),
    "float32": lambda a: a.astype(np.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "read-only": make_read_only,
    "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
    "arrow": lambda a: pa.chunked_array([a]) if a.ndim == 1 else pa.table(list(a.T), ["a", "b"]),
    "masked": np.ma.asarray,
    "xarray": xr.DataArray,
    "nullable": lambda a: pd.DataFrame(a).astype("Int64").squeeze(),
    "polars": lambda a: pl.Series(a) if a.ndim == 1 else pl.DataFrame(a),
}

INDEXES = {
    "text": lambda t: pd.Index([f"rów {k}" for k in t.index]),
    "descending": lambda t: t.index[::-1],
    "repeated": lambda t: t.index // 2,
    "dates": lambda t: pd.DatetimeIndex(t.date),
    "zoned": lambda t: pd.DatetimeIndex(t.date, tz="Europe/Paris"),
    "periods": lambda t: pd.PeriodIndex(t.date, freq="W"),
    "categorical": lambda t: pd.CategoricalIndex(t.g),
    "nullable": lambda t: t.index.astype("Int64"),
    "two levels": lambda t: pd.MultiIndex.from_arrays([t.g.values, t.index]),
}


def fit_coefficients(model):
    return model.fit().params["coef"].values


@pytest.mark.parametrize("convert", TABLES.values(), ids=TABLES)
def test_table_type_does_not_change_the_fit(table, convert):
    seconds = (table.date - pd.Timestamp("1970-01-01")).dt.total_seconds()
    X = np.column_stack([np.ones(80), table.x, table.g == "b", table.g == "c", table.k, seconds])
    fit = Model("y ~ x + g + k + date", convert(table)).fit()
    assert_allclose(fit.params["coef"], fit_coefficients(Model.from_arrays(X, table.y)), rtol=1e-6)
    assert_allclose(fit.predict(convert(table))["mean"], fit.fitted, atol=1e-8)


@pytest.mark.parametrize("convert", ARRAYS.values(), ids=ARRAYS)
def test_array_type_does_not_change_the_fit(table, convert):
    X, y = np.c_[np.ones(80), (100 * table.x).round()], (100 * table.y).round().to_numpy()
    expected = Model.from_arrays(X, y).fit()
    fit = Model.from_arrays(convert(X), convert(y)).fit()
    assert_allclose(fit.params["coef"], expected.params["coef"])
    assert_allclose(fit.predict(convert(X))["mean"], expected.fitted)
    assert Model.from_sample(convert(y)).fit().params.equals(Model.from_sample(y).fit().params)


@pytest.mark.parametrize("make_index", INDEXES.values(), ids=INDEXES)
def test_any_index_labels_the_rows_and_can_be_saved(table, make_index, tmp_path):
    labels = make_index(table)
    fit = Model("y ~ x + g", table.set_axis(labels)).fit()
    assert fit.outliers.indexes["obs"].tolist() == labels.tolist()
    assert fit.outliers[:4].all() and str(labels[0]) in fit.summary()
    fit.to_datatree().to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as saved:
        assert list(map(str, saved["rows"].indexes["obs"])) == list(map(str, labels))


@pytest.mark.parametrize(
    ("column", "dtype", "missing_value"),
    [
        ("y", "float64", np.nan),
        ("x", object, None),
        ("x", object, pd.NA),
        ("x", "Float64", pd.NA),
        ("k", "Int64", pd.NA),
        ("g", "category", None),
        ("g", "string", pd.NA),
        ("g", object, ""),
        ("date", "datetime64[ns]", pd.NaT),
    ],
)
def test_a_missing_value_drops_its_row_with_one_warning(table, column, dtype, missing_value):
    formula, incomplete = "y ~ x + g + k + date", table.astype({column: dtype})
    incomplete.loc[7, column] = missing_value
    with pytest.warns(UserWarning, match=rf"1 of 80 rows .* '{column}' \(row 7\)") as caught:
        fit = Model(formula, incomplete).fit()
    assert len(caught) == 1 and caught[0].filename == __file__
    assert 7 not in fit.weights["obs"] and 79 in fit.weights["obs"]
    assert_allclose(fit.params["coef"], fit_coefficients(Model(formula, table.drop(7))))
    assert np.isnan(fit.predict(incomplete)["mean"]).sum() == (column != "y")


def test_a_masked_value_is_missing_and_an_unused_column_does_not_matter(table):
    with warnings.catch_warnings(action="error"):
        Model("y ~ x", table.assign(z=np.nan))
    with pytest.warns(UserWarning, match="4 of 80"):
        fit = Model.from_sample(np.ma.masked_greater(table.y.values, 20)).fit()
    assert_array_equal(fit.weights["obs"], np.arange(4, 80))


def test_series_are_aligned_by_their_labels(table):
    X = table[["x", "z"]]
    assert_allclose(
        fit_coefficients(Model.from_arrays(X, table.y[::-1])),
        fit_coefficients(Model.from_arrays(X, table.y)),
    )
    with pytest.raises(ValueError, match="other row labels"):
        Model.from_arrays(X, table.y.set_axis(table.index + 1))
    fit = Model.from_arrays(X, table.y).fit()
    assert_allclose(fit.predict(table[["z", "g", "x"]])["mean"], fit.fitted)


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("größe (m)", "np.log(`größe (m)`)"),
        ("a/b $", "log(Q('a/b $'))"),
        ("\N{MICRO SIGN}g", "np.log(\N{MICRO SIGN}g)"),
        ("e\N{COMBINING ACUTE ACCENT}", "log(\N{LATIN SMALL LETTER E WITH ACUTE})"),
        ("Air.Flow", "log(`Air.Flow`)"),
        (2, "log(`2`)"),
        ("C", "log(C)"),
    ],
)
def test_column_names_that_are_not_identifiers(table, name, term):
    renamed = table.rename(columns={"z": name, "y": "my y"})
    fit = Model(f"`my y` ~ x + {term}", renamed).fit()
    assert_allclose(fit.params["coef"], fit_coefficients(Model("y ~ x + log(z)", table)))
    assert_allclose(fit.predict(renamed)["mean"], fit.fitted)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.astype("datetime64[s]"),
        lambda d: d.dt.date,
        lambda d: d.dt.tz_localize("Asia/Tokyo"),
        lambda d: d.dt.to_period("D"),
        lambda d: d - d[0],
    ],
)
def test_dates_and_durations_are_converted_to_seconds(table, convert):
    weekly = table.assign(date=convert(table.date), y=table.y + 604.8 * table.index)
    fit = Model("y ~ date + x + g", weekly).fit()
    assert fit.params["coef"].sel(term="date") == pytest.approx(1e-3, rel=1e-4)
    assert "date in seconds" in fit.summary()
    assert_allclose(fit.predict(weekly)["mean"], fit.fitted, atol=1e-6)
    with pytest.raises(TypeError, match="'date' must hold"):
        fit.predict(weekly.assign(date=2020))


def test_new_dates_may_be_text_and_are_in_the_fitted_zone(table):
    fit = Model("y ~ date", table.assign(date=table.date.dt.tz_localize("Asia/Tokyo"))).fit()
    for text in ("2020-01-08", "2020-01-07T15:00Z"):
        assert fit.predict({"date": [text]})["mean"] == pytest.approx(fit.fitted[1].item(), 1e-9)


@pytest.mark.parametrize(
    ("write_csv", "message"),
    [
        (lambda t: t.to_csv(sep=";"), "no column 'g', 'x', 'y'. They have: ';x;z"),
        (lambda t: t.to_csv().replace(",", ", "), "They have: .* ' x'"),
        (lambda t: t.to_csv(decimal=","), "'x' holds numbers as text"),
        (lambda t: t.assign(x=t.x.map("{:.0%}".format)).to_csv(), "'x' holds numbers as text"),
        (lambda t: t.assign(x=t.z.map("${:,.2f}".format)).to_csv(), "'x' holds numbers as text"),
        (lambda t: t.assign(x=["?", *t.x[1:]]).to_csv(), r"as text, .* beside '\?'"),
        (lambda t: t.assign(x=t.x.map("{} kg".format)).to_csv(), "'x' holds text that differs"),
        (lambda t: t.assign(x=t.date[t.k].values).to_csv(), "'x' holds dates as text"),
        (lambda t: t.assign(g=["a ", *t.g[1:]]).to_csv(), "'g' has levels that differ only"),
        (lambda t: t.assign(g=["oslo", *["Oslo"] * 79]).to_csv(), "'Oslo' and 'oslo'"),
    ],
)
def test_a_misparsed_file_raises_an_error_that_names_the_column(table, write_csv, message):
    with pytest.raises(ValueError, match=message):
        Model("y ~ x + g", pd.read_csv(io.StringIO(write_csv(table))))


def test_numbers_as_text_may_be_declared_a_factor(table):
    text = table.astype({"k": str})
    assert_allclose(
        fit_coefficients(Model("y ~ x + C(k)", text)),
        fit_coefficients(Model("y ~ x + C(k)", table)),
    )


@pytest.mark.parametrize("from_formula", [True, False])
def test_the_callers_data_are_neither_changed_nor_shared(table, from_formula):
    data = {name: table[name].to_numpy(np.float64, copy=True) for name in ("x", "y", "z")}
    data["n"] = table.k.to_numpy() + 1.0
    original = copy.deepcopy(data)

    def build_model(d):
        keywords = {"offset": d["z"], "freq_weights": d["n"]}
        if from_formula:
            return Model("y ~ x", d, **keywords)
        return Model.from_arrays(d["x"], d["y"], **keywords)

    model = build_model(data)
    first = model.fit()
    for result in (first.weights, first.fitted, first.residuals, first.params["coef"], first.cov):
        result.values[:] = 0
    for name, column in data.items():
        assert_array_equal(column, original[name])
        column[:] = 0
    expected = build_model(original).fit()
    assert model.fit().to_datatree().identical(expected.to_datatree())
    assert first.summary() == expected.summary()
