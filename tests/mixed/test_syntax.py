"""Group terms in formulas, and the errors that name them."""

import numpy as np
import polars as pl
import pytest
from support.mixed import simulate_groups

import hellingerpm as hpm
from hellingerpm.mixed.syntax import has_group_terms, parse_mixed_formula


@pytest.fixture
def data():
    table = simulate_groups(0)
    return table.assign(one="a", row=table.index, same=-table.g)


@pytest.mark.parametrize(
    ("formula", "fixed", "terms"),
    [
        ("y ~ (1|g)", "y ~ 1", [("1", ("g",), True)]),
        ("y ~ (x || g) + x - 1", "y ~ 1 + x - 1", [("x", ("g",), False)]),
        ("y ~ x + (1|a/b) + z", "y ~ x + z", [("1", ("a",), True), ("1", ("a", "b"), True)]),
        ("y ~ I(a | b) + (I(c | d) | `g|h`)", "y ~ I(a | b)", [("I(c | d)", ("g|h",), True)]),
        ("y ~ (1|C(g)) + (1|h)", "y ~ 1", [("1", ("g",), True), ("1", ("h",), True)]),
    ],
)
def test_terms_are_separated_from_the_fixed_part(formula, fixed, terms):
    parsed = parse_mixed_formula(formula)
    assert (parsed.fixed, [term[1:] for term in parsed.terms]) == (fixed, terms)


@pytest.mark.parametrize("formula", ["y ~ I(a | b)", "y ~ {a | b}", "y ~ `(a|b)`", None])
def test_other_bars_are_not_group_terms(formula):
    assert not has_group_terms(formula)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(1 | one)", r"\(1 \| one\).*one level"),
        ("(1 | row)", r"\(1 \| row\).*a level for every row"),
        ("(1 | school)", r"\(1 \| school\).*'school'"),
        ("(dose | g)", r"\(dose \| g\).*'dose'"),
        ("(1 | g) + (x | g)", "'Intercept' varies by 'g' twice"),
        ("(1 | g) + (1 | same)", "define the same groups"),
        ("C(g) + (1 | g)", r"\(1 \| g\).*fixed terms already"),
        ("x:(1 | g)", "must be added"),
        ("( | g)", "both sides"),
        ("(1 | np.floor(g))", "not a column"),
    ],
)
def test_unusable_term_is_named(data, terms, message):
    with pytest.raises(ValueError, match=message):
        hpm.Model(f"y ~ {terms}", data).fit()


def test_unknown_method_and_option_are_refused(data):
    model = hpm.Model("y ~ x + (1 | g)", data)
    with pytest.raises(ValueError, match="'hellinger', 'mle'"):
        model.fit("huber")
    with pytest.raises(TypeError, match="no option 'reml'"):
        model.fit(reml=False)


def test_too_many_crossed_effects_are_refused_before_fitting():
    rows = np.arange(40_000)
    table = {"y": np.sin(rows), "a": rows % 9001, "b": rows // 4}
    with pytest.raises(ValueError, match="limit is 8,000"):
        hpm.Model("y ~ (1 | a) + (1 | b)", table)


@pytest.mark.containers
def test_missing_labels_and_slopes_are_dropped_with_one_warning(data):
    incomplete = data.assign(
        g=data.g.astype(str).where(data.row != 3), x=data.x.where(data.row != 9)
    )
    with pytest.warns(UserWarning) as caught:
        fit = hpm.Model("y ~ 1 + (x || g)", incomplete).fit("mle")
    assert len(caught) == 1 and not {3, 9} & set(fit.weights["obs"].values)
    expected = hpm.Model("y ~ 1 + (x || g)", data.drop([3, 9])).fit("mle")
    np.testing.assert_allclose(fit.table(), expected.table(), atol=1e-3)


@pytest.mark.containers
def test_dot_omits_the_grouping_and_transforms_apply_to_new_rows(data):
    table = pl.DataFrame({name: data[name].to_numpy() for name in ("y", "x", "g")})
    fit = hpm.Model("y ~ . + (scale(x) | g)", table).fit()
    assert fit.params["term"].values.tolist() == ["Intercept", "x"]
    assert fit.params["group_pair"].values.tolist() == ["Intercept,scale(x)|g"]
    np.testing.assert_allclose(fit.predict(table[:5])["mean"], fit.fitted[:5])
