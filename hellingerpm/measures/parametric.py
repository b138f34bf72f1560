"""A distribution together with the names and values of its parameters."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from hellingerpm.families.builtin import FAMILIES
from hellingerpm.families.family import Family
from hellingerpm.measures.distributions import DistributionAdapter
from hellingerpm.numerics.compilation import Array, build_function
from hellingerpm.numerics.validation import check_choice

# Conversions from the parameters of PyMC's random variable to the keywords of `dist`.
_PARAMETER_CONVERTERS: dict[Any, Callable[..., dict[str, Any]]] = {
    pm.Gamma: lambda alpha, scale: {"alpha": alpha, "beta": 1 / scale},
    pm.Exponential: lambda mu: {"lam": 1 / mu},
    pm.NegativeBinomial: lambda n, p: {"mu": n * (1 - p) / p, "alpha": n},
    pm.HalfNormal: lambda loc, sigma: {"sigma": sigma},
}
# Parameters that define the support; the density is not differentiable in them.
_SUPPORT_PARAMETERS = ("n", "N", "k", "lower", "upper")


class ParametricDistribution(NamedTuple):
    """A distribution, its parameter values, and a function of y with one score column per name.

    Attributes
    ----------
    family
        The built-in family with exactly these parameters, if there is one.
    """

    distribution: DistributionAdapter
    values: dict[str, float]
    free_names: list[str]
    compute_scores: Callable[[Array], Array]
    family: Family | None = None


def read_parametric_distribution(
    source: Any, parameters: Mapping[str, Any]
) -> ParametricDistribution:
    """Read a family's name or a PyMC class with its parameters, or a distribution that has them."""
    values = check_numbers(parameters)
    if isinstance(source, str):
        check_choice("family", source, FAMILIES)
        family = FAMILIES[source]
        check_parameter_names(
            values, [*family.parameter_names, *filter(None, [family.known_parameter])], source
        )
        return _read_pymc_distribution(family.distribution, values)
    if isinstance(source, type) and hasattr(source, "dist"):
        if not values:
            raise TypeError(f"Give the parameters of {source.__name__} as keywords.")
        return _read_pymc_distribution(source, values)
    if values:
        raise TypeError("Parameter keywords require a family name or a PyMC class.")
    if isinstance(source, TensorVariable):
        return _read_pymc_distribution(*read_pymc_parameters(source))
    return _read_scipy_distribution(DistributionAdapter(source, "distribution"))


def check_numbers(parameters: Mapping[str, Any]) -> dict[str, float]:
    """Return the parameters as floats, or raise an error that names one which is not finite."""
    for name, value in parameters.items():
        if np.ndim(value) or not isinstance(np.asarray(value).item(), Real):
            raise TypeError(f"{name} must be a number; got {value!r}.")
        if not np.isfinite(value) and (name not in _SUPPORT_PARAMETERS or np.isnan(value)):
            raise ValueError(f"{name} must be finite; got {value!r}.")
    return {name: float(value) for name, value in parameters.items()}


def check_parameter_names(values: Mapping[str, float], names: list[str], family: str) -> None:
    """Raise a TypeError unless `values` has exactly these names."""
    if set(values) != set(names):
        raise TypeError(
            f"family={family!r} needs the parameters {', '.join(names) or 'none'}; "
            f"got {', '.join(values) or 'none'}."
        )


def compute_coordinates(family: Family, values: Mapping[str, float]) -> tuple[Array, Array]:
    """Return the coordinates of `family` at the parameter `values`, and their Jacobian."""
    vector = pt.dvector()
    free_names = [vector[k] for k in range(len(family.parameter_names))]
    coordinates = list(family.build_coordinates(free_names))
    jacobian = [pt.grad(coordinate, vector) for coordinate in coordinates]
    function = build_function([vector], [pt.stack(coordinates), pt.stack(jacobian)], "FAST_COMPILE")
    with np.errstate(all="ignore"):
        point, derivatives = function([values[name] for name in family.parameter_names])
    if not np.isfinite(point).all():
        raise ValueError(f"family={family.name!r} is undefined at {dict(values)}.")
    return point, derivatives


def get_pymc_class(source: Any) -> Any:
    """Return the PyMC class that made a random variable, or None."""
    op_type = type(getattr(getattr(source, "owner", None), "op", None))
    return next(
        (
            candidate
            for candidate in vars(pm).values()
            if getattr(candidate, "rv_type", None) is op_type
        ),
        None,
    )


def read_pymc_parameters(variable: TensorVariable) -> tuple[Any, dict[str, float]]:
    """Return the PyMC class of a random variable, and the keywords that rebuild it."""
    cls = get_pymc_class(variable)
    if variable.ndim or cls is None or "logp" not in vars(cls):
        raise ValueError(
            "The parameters of this PyMC distribution cannot be read. It must be univariate; "
            "then pass its class and keywords, as in (pm.Gumbel, mu=0, beta=1)."
        )
    values = {}
    names = list(inspect.signature(cls.logp).parameters)[1:]
    for name, tensor in zip(names, variable.owner.op.dist_params(variable.owner)):
        if pm.pytensorf.find_rng_nodes([tensor]):
            raise ValueError(f"The distribution's {name} must be fixed, not random.")
        values[name] = tensor.eval(mode="FAST_COMPILE")
    return cls, check_numbers(_PARAMETER_CONVERTERS.get(cls, dict)(**values))


def _read_pymc_distribution(cls: Any, values: dict[str, float]) -> ParametricDistribution:
    family = next(
        (
            family
            for family in FAMILIES.values()
            if family.distribution is cls
            and {*family.parameter_names} == {*values} - {family.known_parameter}
        ),
        None,
    )
    free_names = (
        list(family.parameter_names)
        if family
        else [n for n in values if n not in _SUPPORT_PARAMETERS]
    )
    if cls is pm.NegativeBinomial:
        free_names = free_names if family else list(values)
    tensors = {
        name: pt.constant(value, dtype="float64")
        if name in free_names or not value.is_integer()
        else int(value)
        for name, value in values.items()
    }
    distribution = DistributionAdapter(cls.dist(**tensors), f"{cls.__name__} at {values}")

    def compute_scores(y: Array) -> Array:
        symbols, value, vector = (
            {name: pt.dscalar() for name in free_names},
            pt.dscalar(),
            pt.dvector(),
        )
        logp = pm.logp(cls.dist(**tensors | symbols), value)
        derivatives = vectorize_graph(pt.grad(logp, list(symbols.values())), {value: vector})
        function = build_function([vector, *symbols.values()], derivatives, "FAST_COMPILE")
        with np.errstate(all="ignore"):
            columns = function(y, *(values[name] for name in free_names))
        return np.column_stack([np.broadcast_to(column, y.shape) for column in columns])

    return ParametricDistribution(
        distribution, values, _require_free_parameters(free_names), compute_scores, family
    )


def _read_scipy_distribution(distribution: DistributionAdapter) -> ParametricDistribution:
    frozen = distribution.source
    if not hasattr(frozen, "kwds"):
        raise TypeError("A SciPy distribution must be a frozen one here, such as stats.norm(0, 1).")
    shapes = frozen.dist.shapes.replace(" ", "").split(",") if frozen.dist.shapes else []
    values = dict.fromkeys([*shapes, "loc"], 0.0) | ({} if distribution.discrete else {"scale": 1})
    values = check_numbers(values | dict(zip(values, frozen.args)) | frozen.kwds)
    logp = frozen.dist.logpmf if distribution.discrete else frozen.dist.logpdf

    def perturb_parameter(name: str, sign: int) -> dict[str, float]:
        step_scale = values.get("scale", 1.0) if name == "loc" else abs(values[name]) or 1.0
        return values | {name: values[name] + sign * 1e-5 * step_scale}

    def compute_scores(y: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.column_stack([
                (logp(y, **perturb_parameter(name, 1)) - logp(y, **perturb_parameter(name, -1)))
                / (perturb_parameter(name, 1)[name] - perturb_parameter(name, -1)[name])
                for name in free_names
            ])  # fmt: skip

    free_names = [
        name
        for name in values
        if frozen.dist.support(**perturb_parameter(name, 1)) == frozen.support()
        and not (distribution.discrete and name == "loc")
    ]
    return ParametricDistribution(
        distribution, values, _require_free_parameters(free_names), compute_scores
    )


def _require_free_parameters(free_names: list[str]) -> list[str]:
    if not free_names:
        raise ValueError(
            "The support depends on every parameter of this distribution, so none has a score."
        )
    return free_names
