"""Finite mixtures of normal or of Poisson components, for samples."""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import combinations
from numbers import Integral
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from hellingerpm.families.builtin import COUNT_SUPPORT, NORMAL, POISSON
from hellingerpm.families.family import Family
from hellingerpm.families.links import LINKS
from hellingerpm.numerics.compilation import Array

MAX_COMPONENTS = 5
_COMPONENT_FAMILIES = {"normal": NORMAL, "poisson": POISSON}


def mixture(family: str = "normal", components: int = 2) -> Family:
    """Return a finite mixture, to pass as the `family` of `Model.from_sample`.

    Parameters
    ----------
    family : {"normal", "poisson"}
        The family of the components.
    components : int, default 2
        The number of components, from 2 to 5.

    Returns
    -------
    Family
        Its parameters are `w`, `mu` and, for the normal, `sigma`, each over `component`.
    """
    if family not in _COMPONENT_FAMILIES:
        raise ValueError(f"A mixture's family must be 'normal' or 'poisson'; got {family!r}.")
    if not isinstance(components, Integral) or not 2 <= components <= MAX_COMPONENTS:
        raise ValueError(
            f"components must be an integer from 2 to {MAX_COMPONENTS}; got {components!r}."
        )
    return _build_mixture(family, int(components), False)


def get_log_odds_mixture(family: Family) -> Family:
    """Return the same mixture, parameterized by the log odds ``log(w_k / w_0)``."""
    return _build_mixture(family.name.split()[0], family.component_count, True)


def sort_components(family: Family, theta: Array) -> Array:
    """Return the mixture coordinates `theta` with the components sorted by their means."""
    component_count = family.component_count
    *component_parameters, log_odds = np.insert(
        theta, theta.size - component_count + 1, 0.0
    ).reshape(-1, component_count)[:, theta[:component_count].argsort()]
    return np.r_[np.ravel(component_parameters), log_odds[1:] - log_odds[0]]


class _MixtureAdapter:
    """An adapter with the interface of a PyMC class and a scalar keyword for each parameter."""

    def __init__(self, base: Family, component_count: int) -> None:
        self.base, self.component_count = base, component_count

    def build_components(self, values: dict[str, Any]) -> list[TensorVariable]:
        names = self.base.parameter_names
        return [
            self.base.distribution.dist(**{name: values[f"{name}_{k}"] for name in names})
            for k in range(self.component_count)
        ]

    def build_weights(self, values: dict[str, Any]) -> list[TensorVariable]:
        if "w_0" in values:
            return [values[f"w_{k}"] for k in range(self.component_count)]
        odds = [1.0, *(pt.exp(values[f"log_odds_{k}"]) for k in range(1, self.component_count))]
        return [term / sum(odds) for term in odds]

    def by_component(self, values: dict[str, Any]) -> dict[str, list[TensorVariable]]:
        parameters = {
            name: [values[f"{name}_{k}"] for k in range(self.component_count)]
            for name in self.base.parameter_names
        }
        return {"w": self.build_weights(values), **parameters}

    def _build_arguments(
        self, values: dict[str, Any]
    ) -> tuple[TensorVariable, list[TensorVariable]]:
        broadcast = dict(zip(values, pt.broadcast_arrays(*values.values())))
        return pt.stack(self.build_weights(broadcast), axis=-1), self.build_components(broadcast)

    def dist(self, **values: Any) -> TensorVariable:
        return pm.Mixture.dist(*self._build_arguments(values))

    def __call__(self, name: str, observed: Array, dims: str, **values: Any) -> TensorVariable:
        return pm.Mixture(name, *self._build_arguments(values), observed=observed, dims=dims)

    def build_log_weighted_sum(
        self, function: Any, y: TensorVariable, values: dict[str, Any]
    ) -> TensorVariable:
        """Return the log of the weighted sum of `exp(function(component, y))`, elementwise."""
        log_terms = [
            pt.log(weight) + function(component, y)
            for weight, component in zip(self.build_weights(values), self.build_components(values))
        ]
        # Log-sum-exp; the lower bound keeps the shift finite outside the support.
        shift = pt.maximum(reduce(pt.maximum, log_terms), -1e300)
        return shift + pt.log(sum(pt.exp(term - shift) for term in log_terms))


@cache
def _build_mixture(name: str, component_count: int, uses_log_odds: bool) -> Family:
    base = _COMPONENT_FAMILIES[name]
    adapter = _MixtureAdapter(base, component_count)
    component_names = [
        f"{parameter}_{k}" for parameter in base.parameter_names for k in range(component_count)
    ]
    component_links = tuple(link for link in base.links for _ in range(component_count))
    log_odds_names = [f"log_odds_{k}" for k in range(1, component_count)]

    def build_parameters(*point: TensorVariable) -> dict[str, TensorVariable]:
        values = {
            key: LINKS[link].symbolic_inverse(coordinate)
            for key, link, coordinate in zip(component_names, component_links, point)
        }
        log_odds = dict(zip(log_odds_names, point[len(component_names) :]))
        if uses_log_odds:
            return values | log_odds
        return {
            f"w_{k}": weight for k, weight in enumerate(adapter.build_weights(log_odds))
        } | values

    def build_coordinates(*values: TensorVariable) -> Sequence[TensorVariable]:
        linked = [
            LINKS[link].symbolic(value)
            for link, value in zip(component_links, values[component_count:])
        ]
        return [*linked, *(pt.log(weight / values[0]) for weight in values[1:component_count])]

    return Family(
        f"{name} mixture",
        adapter,
        build_parameters,
        nuisance=(*component_names[1:], *log_odds_names),
        links=component_links + ("identity",) * (component_count - 1)
        if uses_log_odds
        else ("logit",) * component_count + component_links,
        coordinates=None if uses_log_odds else build_coordinates,
        surrogate_logp=lambda y, *point: adapter.build_log_weighted_sum(
            pm.logp, y, build_parameters(*point)
        ),
        log_cdf=lambda y, *point: adapter.build_log_weighted_sum(
            pm.logcdf, y, build_parameters(*point)
        ),
        propose_starts=lambda y, counts: _propose_starts(base, component_count, y, counts),
        component_count=component_count,
        constructor=(_build_mixture, (name, component_count, uses_log_odds)),
        **(COUNT_SUPPORT if base.discrete else {"linearize": lambda y, known_values: y}),
    )


def _propose_starts(base: Family, component_count: int, y: Array, counts: Array) -> Iterator[Array]:
    """Yield starts from the median and MAD of the segments of each partition of the sorted sample.

    The sample is reduced to 400 quantiles, and the partitions split those at a fixed set of ranks.
    """
    order = y.argsort()
    probabilities = (np.arange(400) + 0.5) / 400
    y = y[order][np.searchsorted(np.cumsum(counts[order]), probabilities * counts.sum())]
    min_scale = np.ptp(y[40:360]) / 100 or 1.0
    for split_ranks in combinations([10, 20, *range(40, 400, 40), 380, 390], component_count - 1):
        segments = np.split(y, split_ranks)
        medians = np.array([np.median(segment) for segment in segments])
        log_odds = np.log([segment.size / segments[0].size for segment in segments[1:]])
        if base.discrete:
            yield np.r_[np.log(medians + 0.2 * np.arange(1, component_count + 1)), log_odds]
        else:
            scales = [
                max(1.6 * np.median(np.abs(segment - median)), min_scale)
                for segment, median in zip(segments, medians)
            ]
            yield np.r_[medians, np.log(scales), log_odds]
