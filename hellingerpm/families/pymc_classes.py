"""Families built from univariate PyMC distribution classes, for samples."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, product
from operator import itemgetter
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from hellingerpm.families.bounded_support import BOUNDED_SUPPORT_CLASSES, build_bounded_family
from hellingerpm.families.builtin import (
    COUNT_SUPPORT,
    FAMILIES,
    POSITIVE_SUPPORT,
    PROPORTION_SUPPORT,
    smooth_abs,
)
from hellingerpm.families.circular import VON_MISES
from hellingerpm.families.family import Family
from hellingerpm.families.links import LINKS
from hellingerpm.numerics.compilation import Array, build_function

# The responses at which a log density is evaluated to infer links and the support.
_PROBE_VALUES = np.array([-40.0, -2.0, -1.0, 0.0, 0.25, 0.55, 0.95, 1.0, 2.0, 40.0])
_REAL_SUPPORT: dict[str, Any] = {"linearize": lambda y, known_values: y}
_POSITIVE_COUNT_SUPPORT = COUNT_SUPPORT | {
    "support": lambda y, known_values: (y >= 1) & (y == np.round(y)),
    "support_text": "a whole number of 1 or more",
}
_BINOMIAL_SUPPORT = {
    key: getattr(FAMILIES["binomial"], key) for key in (*COUNT_SUPPORT, "known_parameter")
}
# The classes whose parameter `n` is a known number of trials.
_BINOMIAL_CLASSES = (pm.Binomial, pm.BetaBinomial, pm.ZeroInflatedBinomial)


@cache
def build_pymc_family(distribution: Any) -> Family:
    """Return the family whose coordinates are the link-transformed parameters of the class."""
    for family in (*FAMILIES.values(), VON_MISES):
        if family.distribution is distribution:
            return family
    if distribution in BOUNDED_SUPPORT_CLASSES:
        return build_bounded_family(distribution)
    if not hasattr(distribution, "dist"):
        raise TypeError(
            f"family must be a name or a PyMC distribution class; got {distribution!r}."
        )
    names = _find_parameter_names(distribution)
    if "psi" in names and not distribution.dist(*[0.5] * len(names)).dtype.startswith("int"):
        raise ValueError(
            f"family={distribution.__name__} has both a point mass and a density. "
            "Of such classes only HurdleGamma and HurdleLogNormal can be fitted."
        )
    has_trials = "n" in names and issubclass(distribution, _BINOMIAL_CLASSES)
    free_names = [name for name in names if not (has_trials and name == "n")]
    log_density, discrete = _make_probe_function(
        distribution, free_names, {"n": 50} if has_trials else {}
    )
    links = tuple(_infer_link(log_density, len(free_names), k) for k in range(len(free_names)))

    def build_parameters(*point: Any) -> dict[str, Any]:
        values = {
            name: LINKS[link].symbolic_inverse(coordinate)
            for name, link, coordinate in zip(free_names, links, point)
        }
        return values | ({"n": point[-1].astype("int64")} if has_trials else {})

    return Family(
        distribution.__name__,
        distribution,
        build_parameters,
        nuisance=tuple(free_names[1:]),
        links=links,
        propose_starts=lambda y, counts: _propose_starts(links, y),
        smoothed_logp=_make_asymmetric_laplace_logp(build_parameters)
        if distribution is pm.AsymmetricLaplace
        else None,
        constructor=(build_pymc_family, (distribution,)),
        **(
            _BINOMIAL_SUPPORT
            if has_trials
            else _infer_support(distribution.__name__, log_density, len(free_names), discrete)
        ),
    )


def _make_asymmetric_laplace_logp(parameters: Callable[..., dict[str, Any]]) -> Callable[..., Any]:
    """Return the asymmetric Laplace log density, with `smooth_abs` for the absolute value."""

    def build_logp(y: Any, *point: Any) -> Any:
        kappa, b, mu = itemgetter("kappa", "b", "mu")(parameters(*point))
        kappa_sum, residual = kappa + 1 / kappa, b * (y - mu)
        return (
            pt.log(b / kappa_sum)
            - smooth_abs(kappa_sum * residual / 2)
            - (kappa - 1 / kappa) * residual / 2
        )

    return build_logp


def _find_parameter_names(distribution: Any) -> tuple[str, ...]:
    """Return the first largest set of keywords that ``distribution.dist`` accepts and uses."""
    keywords = [
        name
        for name, parameter in inspect.signature(distribution.dist).parameters.items()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and (parameter.default != 0 or name == "mu")
    ]
    # Exclude alternative parameterizations of an earlier keyword.
    keywords = [
        name
        for name in keywords
        if name not in ("tau", "logit_p") and (name != "lam" or "sigma" not in keywords)
    ]
    for subset_size in range(min(len(keywords), 4), 0, -1):
        for names in combinations(keywords, subset_size):
            symbols = {name: pt.dscalar() for name in names}
            try:
                variable = distribution.dist(**symbols)
            except (
                TypeError,
                ValueError,
                IndexError,
                AttributeError,
                NotImplementedError,
                AssertionError,
            ):
                continue
            # A zero-inflated class builds a vector of weights from its scalar parameters.
            op = variable.owner.op
            takes_vectors = isinstance(op, RandomVariable) and any(op.ndims_params)
            is_scalar = variable.ndim == 0 and not takes_vectors
            if is_scalar and set(symbols.values()) <= set(ancestors([variable])):
                return names
    raise ValueError(
        f"family={distribution.__name__} is not a univariate distribution with scalar parameters."
    )


def _make_probe_function(
    distribution: Any, names: list[str], fixed: dict[str, int]
) -> tuple[Callable[..., Array], bool]:
    """Return the log density at `_PROBE_VALUES` as a function, and whether it is discrete."""
    symbols = {name: pt.dscalar() for name in names}
    variable = distribution.dist(**symbols, **fixed)
    logp = pm.logp(variable, _PROBE_VALUES.astype(variable.dtype))
    function = build_function(list(symbols.values()), [logp], "FAST_COMPILE")

    def evaluate_logp(*values: float) -> Array:
        with np.errstate(all="ignore"):
            return function(*values)[0]

    return evaluate_logp, variable.dtype.startswith("int")


def _infer_link(log_density: Callable[..., Array], parameter_count: int, index: int) -> str:
    """Infer the link of the parameter at `index` from the values that the class rejects."""

    def is_valid(value: float) -> bool:
        try:
            return bool(
                np.isfinite(
                    log_density(*(value if k == index else 0.5 for k in range(parameter_count)))
                ).any()
            )
        except ParameterValueError:
            return False

    return "identity" if is_valid(-0.5) else "log" if is_valid(1.5) else "logit"


def _infer_support(
    name: str, log_density: Callable[..., Array], parameter_count: int, discrete: bool
) -> dict[str, Any]:
    """Infer the support fields of a `Family` from where the log density is finite."""
    try:
        finite_at_low, finite_at_high = (
            np.isfinite(log_density(*np.linspace(start, stop, parameter_count)))
            for start, stop in ((0.3, 0.5), (0.7, 0.9))
        )
    except ParameterValueError:
        finite_at_low, finite_at_high = (
            np.zeros(_PROBE_VALUES.size, dtype=bool),
            np.ones(_PROBE_VALUES.size, dtype=bool),
        )
    is_tested = np.isin(_PROBE_VALUES, (-2.0, 0.25, 0.55, 0.95, 2.0))
    has_negative, *has_unit_interval, has_above_one = finite_at_low[is_tested]
    if discrete and not has_negative and has_above_one:
        return COUNT_SUPPORT if finite_at_low[_PROBE_VALUES == 0] else _POSITIVE_COUNT_SUPPORT
    if (
        not discrete
        and all(has_unit_interval)
        and (finite_at_low == finite_at_high)[is_tested].all()
        and (has_above_one or not has_negative)
    ):
        return (
            _REAL_SUPPORT
            if has_negative
            else POSITIVE_SUPPORT
            if has_above_one
            else PROPORTION_SUPPORT
        )
    raise ValueError(
        f"family={name} has a support that depends on its parameters. Of such classes only "
        f"{', '.join(bounded_class.__name__ for bounded_class in BOUNDED_SUPPORT_CLASSES)} "
        "can be fitted."
    )


def _propose_starts(links: tuple[str, ...], y: Array) -> Iterator[tuple[float, ...]]:
    """Yield starts that treat each parameter as a location, a scale, a rate or a shape."""
    location = float(np.median(y))
    scale = float(np.mean(np.abs(y - location))) or 1.0
    magnitude, squared_ratio = abs(location) or scale, max(abs(location) / scale, 0.3) ** 2
    log_candidates = np.log(
        [
            1.0,
            4.0,
            scale,
            1 / scale,
            magnitude,
            1 / magnitude,
            squared_ratio,
            magnitude * squared_ratio,
            squared_ratio / magnitude,
        ]
    )
    candidates: dict[str, Any] = {
        "identity": (location, 0.5, -0.5),
        "log": log_candidates,
        "logit": (-4.0, -1.5, 0.0, 1.5),
    }
    return product(*(candidates[link] for link in links))
